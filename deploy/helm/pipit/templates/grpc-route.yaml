{{- if .Values.grpcRoute.parentRefs }}
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata:
  name: {{ include "pipit.name" . }}
  labels: {{- include "pipit.labels" . | nindent 4 }}
spec:
  parentRefs: {{ toJson .Values.grpcRoute.parentRefs }}
  hostnames: {{ toJson .Values.grpcRoute.hostnames }}
  rules:
    - backendRefs:
        - {name: {{ include "pipit.name" . }}, port: 50051}
{{- end }}
