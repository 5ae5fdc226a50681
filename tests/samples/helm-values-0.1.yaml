image: { repository: example.com/convserve, tag: "1", pullPolicy: Always, pullSecrets: [{ name: pull }] }
models: [/models/net.onnx]
modelVolume: { persistentVolumeClaim: { claimName: models } }
config:
  l2_pinning: on
  max_queue: 1000000
  models:
    net: { max_batch_size: 4, image: { size: 16 }, labels: [a, b, c, d, e, f, g, h, i, j] }
env: [{ name: CONVSERVE_ACCESS_LOG, value: "1" }]
apiKeySecret: keys
replicas: 2
gpus: 0
gpuResource: nvidia.com/gpu
resources: { requests: { cpu: 1 }, limits: { cpu: 2 } }
service: { type: NodePort, port: 80, grpcPort: 0 }
store: { persistent: true, existingClaim: "", storageClass: shared, accessMode: ReadWriteMany, size: 1Gi }
sharedMemory: 2Gi
sidecars:
  - name: client
    image: example.com/client
    volumeMounts: [{ name: shm, mountPath: /dev/shm }]
    securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
startMinutes: 5
handoverSeconds: 3
drainSeconds: 60
rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
autoscaling: { enabled: true, maxReplicas: 8, queueDepth: 16 }
monitoring: { enabled: true, labels: { release: monitoring }, interval: 30s, rules: "" }
podAnnotations: { team: vision }
runtimeClassName: ""
nodeSelector: { pool: inference }
tolerations: []
affinity: {}
