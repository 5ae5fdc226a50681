apiVersion: v1
kind: Service
metadata:
  {{- include "convserve.metadata" . | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "convserve.selector" . | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.service.port }}, targetPort: http }
    {{- with .Values.service.grpcPort }}
    - { name: grpc, port: {{ . }}, targetPort: grpc, appProtocol: kubernetes.io/h2c }
    {{- end }}
