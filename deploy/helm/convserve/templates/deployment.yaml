{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpus }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpuResource (int .Values.gpus))) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "convserve.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {{ toJson .Values.rollingUpdate }}
  progressDeadlineSeconds: {{ mul 60 (add .Values.startMinutes 10) }}
  selector:
    matchLabels:
      {{- include "convserve.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "convserve.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "convserve.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- /* After the drain, the server flushes its answers and releases the GPU. */}}
      terminationGracePeriodSeconds: {{ add .Values.handoverSeconds .Values.drainSeconds 15 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      containers:
        - name: convserve
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{ concat (list "serve" "--config" "/etc/convserve/convserve.toml") .Values.models | toJson }}
          env: {{ toJson .Values.env }}
          ports:
            - { name: http, containerPort: 8000 }
            {{- if .Values.service.grpcPort }}
            - { name: grpc, containerPort: 8001 }
            {{- end }}
          startupProbe:
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 2
            failureThreshold: {{ mul 30 .Values.startMinutes }}
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          {{- /* The server replaces its own processes first, after --stall-timeout. */}}
          livenessProbe:
            httpGet: { path: /v2/health/live, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: { command: [sleep, {{ int .Values.handoverSeconds | quote }}] }
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/convserve, readOnly: true }
            - { name: store, mountPath: /var/lib/convserve }
            - { name: shm, mountPath: /dev/shm }
            - { name: tmp, mountPath: /tmp }
            {{- if .Values.modelVolume }}
            - { name: models, mountPath: /models, readOnly: true }
            {{- end }}
            {{- if .Values.apiKeySecret }}
            - { name: keys, mountPath: /run/secrets/convserve, readOnly: true }
            {{- end }}
        {{- with .Values.sidecars }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      volumes:
        - name: config
          configMap: { name: {{ include "convserve.name" . }} }
        - name: store
          {{- if .Values.store.persistent }}
          persistentVolumeClaim:
            claimName: {{ .Values.store.existingClaim | default (include "convserve.name" .) | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: {{ quote .Values.sharedMemory }} }
        - name: tmp
          emptyDir: {}
        {{- with .Values.modelVolume }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- with .Values.apiKeySecret }}
        - name: keys
          secret: { secretName: {{ quote . }} }
        {{- end }}
