image:
  # Build deploy/docker/Dockerfile, and push it to where the cluster can pull it.
  repository: convserve
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The arguments of `convserve serve`. With none: the models of `config`, or else hf:microsoft/resnet-50.
models: []
# Any volume source, such as {persistentVolumeClaim: {claimName: models}}. It is mounted at /models.
modelVolume: {}
# The config file, as YAML.
config:
  l2_pinning: auto
  planner: tuned
  log_format: json
# More of the container's variables, such as HF_TOKEN.
env: []
# A Secret whose entry `keys` has the API keys.
apiKeySecret: ""

replicas: 1
# For each pod, which runs an engine on each. With 0 it serves on the CPU.
gpus: 1
gpuResource: nvidia.com/gpu
# The number of workers follows the CPU limit, and with none it follows the whole node.
resources:
  requests: { cpu: "8", memory: 8Gi }
  limits: { cpu: "8", memory: 16Gi }

service:
  type: ClusterIP
  port: 8000
  # 0 for no gRPC.
  grpcPort: 8001

# Plans, compiled kernels and downloads. Replicas that share it tune once, and so give the same bits.
store:
  # If false, each pod starts with an empty one of its own.
  persistent: true
  existingClaim: ""
  storageClass: ""
  # ReadWriteOnce is enough if all replicas run on one node.
  accessMode: ReadWriteMany
  size: 10Gi

# /dev/shm, which only clients in the same pod use. It counts towards the memory limit as it fills.
sharedMemory: 1Gi
# More containers in the pod, such as those clients. They can mount the volume `shm`.
sidecars: []

# A first start downloads, compiles and tunes.
startMinutes: 20
# An ending pod serves on until the Service has dropped it, and then finishes what is under way.
handoverSeconds: 5
drainSeconds: 25
# A surge would wait for a spare GPU. If there is one, maxSurge 1 and maxUnavailable 0 lose no capacity.
rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }

autoscaling:
  # Needs prometheus-adapter, with ../adapter-values.yaml. `replicas` is then the minimum.
  enabled: false
  maxReplicas: 4
  # The mean of the requests that a pod has not yet answered.
  queueDepth: 32

# Needs the Prometheus Operator.
monitoring:
  enabled: false
  # Those by which your Prometheus selects its monitors and rules.
  labels: {}
  interval: 15s
  # Give it with --set-file monitoring.rules=deploy/prometheus/alerts.yml.
  rules: ""

podAnnotations: {}
runtimeClassName: ""
nodeSelector: {}
tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
affinity: {}
