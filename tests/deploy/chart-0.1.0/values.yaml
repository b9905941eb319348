image:
  repository: toolway  # No image is published: build deploy/Dockerfile and push it to your registry.
  tag: ""              # By default, the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

# The text of config.yaml, as with `--set-file config=config.yaml`. Running pods reload it.
config: |
  upstreams:
    time:
      command: uvx
      args: [mcp-server-time]
      stateless: true

# The text of the pins.json that `toolway pin` wrote, if tools are pinned.
pins: ""

# The variables that the config reads, and TOOLWAY_KEY. Each source is optional.
secrets: {}         # Put in a Secret by the chart.
existingSecret: ""  # The name of a Secret of your own.
env: {}             # Those that are no secret.

# More than one replica, and autoscaling, need `redis:` in the config.
replicas: 1
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  targetCpuPercent: 70

# Of several replicas, how many may be evicted at once.
maxUnavailable: 1

# A stopping pod serves on for preStopSeconds, until the load balancers have let go of it, and then drains.
# The grace period must cover that and the config's server.drain_timeout.
preStopSeconds: 5
terminationGracePeriodSeconds: 75

service:
  type: ClusterIP
  port: 8000
  annotations: {}

# Where uvx and npx keep their downloads.
cacheSizeLimit: 2Gi
# A PersistentVolumeClaim for one replica's tokens and callers' folders. Without it they end with the pod.
stateClaim: ""

resources:
  requests: {cpu: 250m, memory: 512Mi}
  limits: {memory: 2Gi}

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
extraVolumes: []
extraVolumeMounts: []
