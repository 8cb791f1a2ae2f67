{{- $name := include "pipit.keysSecret" . }}
{{- if and $name (not .Values.keysSecret) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "pipit.labels" . | nindent 4 }}
{{- $key := randAlphaNum 40 | b64enc }}
{{- /* An upgrade keeps what the cluster has, or it would lock every caller out. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data }}
data: {{ $kept | default (dict "api-keys" $key "scrape-key" $key) | toJson }}
{{- end }}
