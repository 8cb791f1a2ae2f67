{{- if .Values.serviceMonitor.enabled }}
{{- $keysSecret := include "pipit.keysSecret" . }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "pipit.name" . }}
  labels: {{ merge (include "pipit.labels" . | fromYaml) .Values.serviceMonitor.labels | toJson }}
spec:
  jobLabel: app.kubernetes.io/name  # the alert rules expect job="pipit"
  selector:
    matchLabels: {{- include "pipit.selector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      honorLabels: true  # or the operator's own `endpoint` label would displace ours
      {{- if and $keysSecret (not .Values.settings.public_metrics) }}
      authorization:
        credentials: {name: {{ quote $keysSecret }}, key: scrape-key}
      {{- end }}
{{- end }}
