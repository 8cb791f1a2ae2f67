apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "pipit.name" . }}
  labels: {{- include "pipit.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "pipit.selector" . | nindent 6 }}
