{{- if and .Values.store.persistent (not .Values.store.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "convserve.metadata" . | nindent 2 }}
  annotations:
    # Another tuning could pick other kernels, so the plans outlive the release.
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.store.accessMode }}]
  {{- with .Values.store.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: { storage: {{ quote .Values.store.size }} }
{{- end }}
