{{- $keysSecret := include "pipit.keysSecret" . }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.enabled }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource 1)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "pipit.name" . }}
  labels: {{- include "pipit.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "pipit.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pipit.labels" . | nindent 8 }}
    spec:
      enableServiceLinks: false  # a Service named pipit would set PIPIT_PORT
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.graceSeconds 5 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      containers:
        - name: pipit
          image: "{{ required "image.repository must name the image that you built" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            {{- range .Values.models }}
            - {{ quote . }}
            {{- end }}
            - --host=0.0.0.0
            - --port=8000
            - --grpc-port=50051
            - --device={{ ternary "cuda" "cpu" .Values.gpu.enabled }}
            - --grace-seconds={{ .Values.drain.graceSeconds }}
            {{- if $keysSecret }}
            # A file, because SIGHUP can read it again.
            - --api-key-file=/keys/api-keys
            {{- end }}
            {{- include "pipit.flags" . | indent 12 }}
          env:
            - {name: HF_HOME, value: /models/huggingface}
            # Not in /models, where passing the size limit would evict the pod.
            - {name: PIPIT_CACHE_DIR, value: /tmp/packed}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 }}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          # Stays up while the worker restarts, which Pipit survives with its requests.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ quote .Values.drain.delaySeconds }}]
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
            {{- if $keysSecret }}
            - {name: keys, mountPath: /keys, readOnly: true}
            {{- end }}
      volumes:
        - name: models
          {{- if .Values.modelCache.existingClaim }}
          persistentVolumeClaim: {claimName: {{ quote .Values.modelCache.existingClaim }}}
          {{- else }}
          emptyDir: {sizeLimit: {{ .Values.modelCache.sizeLimit }}}
          {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- with $keysSecret }}
        - name: keys
          secret: {secretName: {{ quote . }}}
        {{- end }}
