apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: convserve
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8080"
  # It is never selected by format alone, so it takes no model from another runtime.
  supportedModelFormats:
    - { name: onnx, version: "1", autoSelect: false }
  protocolVersions: [v2]
  containers:
    - name: kserve-container
      image: convserve:0.2.0
      args: [serve, "{{.Name}}=/mnt/models"]
      env:
        - { name: CONVSERVE_PORT, value: "8080" }
        - { name: CONVSERVE_DEVICE, value: cuda }
        - { name: CONVSERVE_L2_PINNING, value: auto }
        - { name: CONVSERVE_LOG_FORMAT, value: json }
      ports:
        - { containerPort: 8080, protocol: TCP }
      startupProbe:
        httpGet: { path: /v2/health/ready, port: 8080 }
        periodSeconds: 5
        failureThreshold: 240
      readinessProbe:
        httpGet: { path: /v2/health/ready, port: 8080 }
      livenessProbe:
        httpGet: { path: /v2/health/live, port: 8080 }
        timeoutSeconds: 5
      resources:
        requests: { cpu: "4", memory: 8Gi }
        limits: { cpu: "4", memory: 8Gi, nvidia.com/gpu: "1" }
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
        seccompProfile: { type: RuntimeDefault }
