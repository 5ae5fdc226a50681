{{- define "convserve.monitoringMetadata" -}}
{{- include "convserve.metadata" . | fromYaml | merge (dict "labels" (deepCopy .Values.monitoring.labels)) | toYaml -}}
{{- end -}}

{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "convserve.monitoringMetadata" . | nindent 2 }}
spec:
  # The job is then "convserve", as the alerts expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "convserve.selector" . | nindent 6 }}
  endpoints:
    - { port: http, path: /metrics, interval: {{ .Values.monitoring.interval }} }
{{- with .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "convserve.monitoringMetadata" $ | nindent 2 }}
spec:
  {{- . | nindent 2 }}
{{- end }}
{{- end }}
