image:
  repository: ""  # required: where you pushed the image of deploy/Dockerfile
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

models: [openai-community/gpt2]  # each is [NAME=]MODEL[@REVISION]
# Flags of `pipit serve`, as in {max_running: 32, log_requests: true, cors_origin: [...]}.
settings:
  log_format: json
env: []  # more variables, such as HF_TOKEN

# The name of a Secret of yours. Its `api-keys` holds the keys, one a line. Its `scrape-key` holds
# one of them for the ServiceMonitor, unless settings.public_metrics is set.
# Without it the chart makes a Secret with a random key, unless settings.no_auth is set.
keysSecret: ""

replicas: 2  # without autoscaling
gpu:
  enabled: false  # one for each pod, which needs the image's cuda target
  resource: nvidia.com/gpu
# Pipit takes its threads and the size of its KV cache from the limits.
resources:
  requests: {cpu: 2, memory: 3Gi}
  limits: {cpu: 2, memory: 3Gi}
nodeSelector: {}
tolerations: []
affinity: {}

modelCache:
  # A claim that every pod can mount. Without one, each new pod downloads the models.
  existingClaim: ""
  sizeLimit: 10Gi  # of a pod's own cache

startupSeconds: 600  # to download and load the models
drain:
  delaySeconds: 5  # still serving, while load balancers learn that the pod is going
  graceSeconds: 25  # then, for open requests to finish
maxUnavailable: 1  # the disruption budget

serviceMonitor:
  enabled: false  # needs the Prometheus Operator
  interval: 15s
  labels: {}

autoscaling:
  # Needs three gauges in the custom metrics API. Besides the two targets below, it keeps the time
  # between tokens under settings.target_token_seconds.
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  waitingPerPod: 4
  # Keeps pods that are busy once the queue has emptied. Default: three quarters of max_running.
  runningPerPod: null

# Gateways that balance each gRPC call, as in [{name: my-gateway}]. Needs the Gateway API.
grpcRoute:
  parentRefs: []
  hostnames: []
