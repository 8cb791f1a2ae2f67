{{- if .Values.autoscaling.enabled }}
{{- $batch := .Values.settings.max_running | default (get .Values.settings "max-running") | default (ternary 256 64 .Values.gpu.enabled) }}
{{- $running := .Values.autoscaling.runningPerPod | default (mulf $batch 0.75) }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "pipit.name" . }}
  labels: {{- include "pipit.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "pipit.name" . }}}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: pipit_requests_waiting}
        target: {type: AverageValue, averageValue: {{ quote .Values.autoscaling.waitingPerPod }}}
    - type: Pods
      pods:
        metric: {name: pipit_requests_running}
        target: {type: AverageValue, averageValue: {{ quote $running }}}
    # Streams slow each other long before any has to wait.
    - type: Pods
      pods:
        metric: {name: pipit_inter_token_load_ratio}
        target: {type: AverageValue, averageValue: "0.8"}  # so that it acts before the alert
  behavior:
    scaleUp:
      # A queue grows until the new pods have loaded, and would ask for ever more of them.
      policies:
        - {type: Percent, value: 100, periodSeconds: 60}
{{- end }}
