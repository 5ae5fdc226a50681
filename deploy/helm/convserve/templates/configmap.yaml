apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "convserve.metadata" . | nindent 2 }}
data:
  convserve.toml: |
    {{- include "convserve.config" . | nindent 4 }}
