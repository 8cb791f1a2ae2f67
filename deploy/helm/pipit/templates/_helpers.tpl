{{/* Short enough to take a suffix. */}}
{{- define "pipit.name" -}}
{{- ternary .Release.Name (print .Release.Name "-pipit") (contains "pipit" .Release.Name) | trunc 58 | trimSuffix "-" -}}
{{- end }}

{{- define "pipit.selector" -}}
app.kubernetes.io/name: pipit
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "pipit.labels" -}}
{{ include "pipit.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The name of the Secret that holds the keys, or nothing if there are none. */}}
{{- define "pipit.keysSecret" -}}
{{- if .Values.keysSecret }}
{{- .Values.keysSecret }}
{{- else if not (or .Values.settings.no_auth (get .Values.settings "no-auth")) }}
{{- include "pipit.name" . }}-api-key
{{- end }}
{{- end }}

{{/* `settings` as flags. Numbers go through JSON, or a million would be written 1e+06. */}}
{{- define "pipit.flags" -}}
{{- range $key, $value := .Values.settings }}
{{- $flag := print "--" (replace "_" "-" $key) }}
{{- if has $flag (list "--host" "--port" "--grpc-port" "--grace-seconds" "--device") }}
{{- fail (print "settings." $key " is set by the chart") }}
{{- else if has $flag (list "--api-key" "--admin-key") }}
{{- fail (print "settings." $key " would show in the pod's spec: use a Secret") }}
{{- else if kindIs "bool" $value }}
{{- if $value }}
- {{ $flag }}
{{- end }}
{{- else if not (kindIs "invalid" $value) }}
{{- range ternary $value (list $value) (kindIs "slice" $value) }}
- {{ print $flag "=" (ternary . (toJson .) (kindIs "string" .)) | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
