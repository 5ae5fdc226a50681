{{- define "convserve.name" -}}
{{- $name := contains "convserve" .Release.Name | ternary .Release.Name (printf "%s-convserve" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "convserve.selector" -}}
app.kubernetes.io/name: convserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "convserve.metadata" -}}
name: {{ include "convserve.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "convserve.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end -}}

{{/* The config file: the user's settings, and those that must match the pod. */}}
{{- define "convserve.config" -}}
{{- $owned := dict
  "host" "service" "port" "service" "grpc_port" "service.grpcPort" "device" "gpus" "drain_timeout" "drainSeconds"
  "cache_dir" "store" "api_key_file" "apiKeySecret" "tls_cert" "an Ingress" "tls_key" "an Ingress" -}}
{{- range $key, $_ := .Values.config -}}
  {{- with get $owned (replace "-" "_" $key) -}}
    {{- fail (printf "config.%s would not match the pod; use %s instead" $key .) -}}
  {{- end -}}
{{- end -}}
{{- $gpus := int .Values.gpus -}}
{{- $own := dict
  "version" 1
  "device" (eq $gpus 0 | ternary "cpu" (printf "cuda:%s" (until $gpus | join ",")))
  "drain_timeout" (printf "%ds" (int .Values.drainSeconds)) -}}
{{- if .Values.service.grpcPort }}{{ $_ := set $own "grpc_port" 8001 }}{{ end -}}
{{- if .Values.apiKeySecret }}{{ $_ := set $own "api_key_file" "/run/secrets/convserve/keys" }}{{ end -}}
{{- /* Helm reads every number of a values file as a float. */ -}}
{{- regexReplaceAll "(?m)( = -?[0-9]+)\\.0$" (merge $own .Values.config | toToml) "${1}" -}}
{{- end -}}
