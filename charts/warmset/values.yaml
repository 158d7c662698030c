# values.schema.json refuses a key that is not here, and a value out of range.

image:
  # Each image is <registry>/<name>:<tag>, where the names are warmset-operator,
  # warmset-device-plugin and warmset-worker. With no registry, the nodes must already have them.
  registry: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of pull secrets. Workers run in their jobs' namespaces, so each of those needs Secrets
  # of these names, as this one does. Warmset copies none.
  pullSecrets: []

hub:
  # Where workers fetch hf:// models from.
  endpoint: https://huggingface.co

s3:
  # For the jobs whose Secret names no AWS_ENDPOINT_URL. Default: Amazon S3, in us-east-1.
  endpoint: ""
  region: ""
  # Whether a job with no keys and no workload identity may use its node's cloud role. Every
  # namespace can then reach whatever that role can.
  allowNodeRole: false

# How workers reach the hub and S3. Nothing else leaves the cluster.
proxy:
  # Such as http://proxy.example.com:3128. Tenants can read it, so a password in it is refused.
  url: ""
  # In place of url: a Secret whose key `url` has it, password and all. Each namespace that runs
  # jobs needs one of this name.
  secretName: ""
  # Hosts, domains and CIDR ranges to reach directly. Loopback, link-local addresses, .svc and
  # .cluster.local always are.
  noProxy: []

# PEM certificates that workers trust beside the public ones, up to 64 KiB: --set-file caBundle=FILE
caBundle: ""

devices:
  # nvml offers each node's NVIDIA GPUs. cpu offers CPU slots in their place.
  source: nvml
  # The slots on each node, from 1 to 256, when the source is cpu.
  cpuSlots: 1
  # On a node that also lists nvidia.com/gpu, only these GPUs are offered: UUIDs, or NVML's indices.
  # Keep NVIDIA's device plugin off them. Any other node offers all of its GPUs.
  include: []
  # These GPUs are never offered, on any node: UUIDs, or NVML's indices.
  exclude: []
  # How a GPU reaches its worker: env (NVIDIA_VISIBLE_DEVICES) or cdi.
  injection: env
  # The RuntimeClass of the device plugin and the workers, unless NVIDIA's runtime is the default.
  runtimeClassName: ""

devicePlugin:
  # Nodes opt in with this label.
  nodeSelector:
    warmset.dev/enabled: "true"
  affinity: {}
  priorityClassName: system-node-critical
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    # Most of the limit is for the CUDA context of a probe.
    limits: {memory: 768Mi}
  # The nodes whose plugins an upgrade replaces at once. Their workers go on meanwhile.
  maxUnavailable: 10%
  # The folder that holds kubelet's device-plugins.
  kubeletDir: /var/lib/kubelet
  # Holds the model cache, the workers' sockets, and the records of slots and faults. At most 47 bytes.
  stateDir: /var/lib/warmset
  # The disk space on each node for the models of all namespaces. The least recently used go first.
  cacheBudget: 100Gi
  # The share of stateDir's file system that stays free, from 0 to 90. Models are evicted to keep it,
  # and a download that cannot is refused. Keep it at or above kubelet's eviction thresholds.
  # A change replaces the workers.
  minFreeDiskPercent: 15
  # The port of its metrics and its probes. With 0 it has neither.
  metricsPort: 8080

# A change here restarts the device plugins. Workers go on. Each time is from 1 to 86400.
health:
  # The XIDs for which NVIDIA's catalogue says to do nothing, or to restart the application. Any
  # other makes its GPU Unhealthy.
  ignoredXids: [
    8, 11, 13, 14, 25, 31, 32, 37, 38, 39, 40, 41, 43, 44, 45, 60, 63, 66, 67, 68, 69, 70, 71, 72,
    75, 76, 77, 80, 82, 83, 84, 85, 86, 88, 89, 92, 93, 94, 96, 97, 98, 99, 100, 101, 102, 103, 104,
    105, 106, 107, 108, 121, 126, 127, 128, 129, 130, 131, 132, 133, 134, 135, 137, 139, 141, 152,
    153, 157, 160, 161
  ]
  # How long a GPU rests after three device failures in a row.
  degradedSeconds: 60
  # The time from a hardware fault to the GPU's first probe, and between probes.
  probeSeconds: 60
  # A worker that makes no progress on a task for this long is replaced.
  watchdogSeconds: 300

placement:
  # For jobs that name none: Fastest, Residency, RoundRobin, LeastLoaded, MostMemoryFree,
  # BestCompute or WeightedRandom. A change restarts nothing.
  defaultPolicy: Fastest
  # A model that has run out of memory on two GPUs is not placed for this long.
  oomCooldownSeconds: 60
  # Work moves off a node that has not been ready for this long.
  lostNodeSeconds: 60
  # Work goes on while its device plugin is down, and moves only after this long. An operator that
  # restarts counts afresh.
  lostPluginSeconds: 3600
  # A waiting job gains a level of priority for each such time.
  ageingSeconds: 300

# A team is a namespace. A change restarts nothing.
teams:
  default:
    # A job that asks for more runs at this: Background, Low, Normal, High or Critical.
    maxPriority: Critical
    # The most GPUs that a namespace has at work, and the most workers that it keeps. Default: any.
    maxGpus: null
  # What a namespace leaves out is the default's. For example:
  #   research: {maxPriority: Normal, maxGpus: 8}
  namespaces: {}

operator:
  # One works, and the others stand by.
  replicas: 2
  # How long a standby waits for a leader that has gone silent. One that stops hands over at once.
  leaseSeconds: 15
  # Root on its node has its token, with which it creates pods in any namespace. These three place
  # the pods of `helm test` and `helm uninstall` too.
  nodeSelector: {}
  tolerations: []
  # Unless this has a podAntiAffinity, the replicas prefer different nodes.
  affinity: {}
  priorityClassName: ""
  # The port of its metrics and its probes. With 0 it has neither.
  metricsPort: 8080
  # Its memory grows with the cluster's GPUs and pods, and with the prompts of unfinished jobs.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}

# External runtimes, each an InferenceRuntime of that name. Beside `enabled`, each takes any field of
# that kind's spec, laid over files/runtimes/NAME.yaml, and `extraArgs` for the end of its command.
# Under any other name, write a whole spec of your own.
runtimes:
  vllm:
    enabled: false
    image: docker.io/vllm/vllm-openai:v0.29.0
  sglang:
    enabled: false
    image: docker.io/lmsysorg/sglang:v0.5.19
  llama-cpp:
    enabled: false
    image: ghcr.io/ggml-org/llama.cpp:server-cuda-b9246
  llama-cpp-embeddings:
    enabled: false
    image: ghcr.io/ggml-org/llama.cpp:server-cuda-b9246

worker:
  # Runs the image warmset-worker-cuda, whose cuBLASLt is meant to speed up prompts and large batches.
  cudaLibraries: false
  # A worker goes this long after its last job, and its models leave memory with it. With 0 it
  # stays only while jobs queue for it. A change restarts nothing.
  idleSeconds: 3600
  # A worker that mounts claims goes this soon, so that they can be mounted elsewhere. Raise it to
  # keep a model from a claim warm.
  claimIdleSeconds: 60
  # A job goes back to placement if no worker has begun it after this long. Allow for an image pull.
  startSeconds: 600
  # The most models that a worker keeps in its device's memory, from 1 to 32. A change restarts no worker.
  maxResidentModels: 4
  # A worker's memory request is always its limit. On a CPU slot the model must fit within it.
  resources:
    requests: {cpu: 100m}
    limits: {memory: 4Gi}
  # A node with a NoSchedule or NoExecute taint that is not listed here takes only the jobs that
  # tolerate it.
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # Decides what may evict a worker. It has no bearing on a job's own priority.
  priorityClassName: ""
  labels: {}
  annotations: {}
  # The group that a worker's claims are given to.
  fsGroup: 65532
  # Variables, such as {WARMSET_CUDA_DISABLE: graphs}. Tenants can read them.
  env: {}

# For the operator, the device plugins and the workers, which a change replaces. text or json.
logFormat: text
# error, warn, info or debug.
logLevel: info

monitoring:
  # These two need the Prometheus Operator, and the labels by which its Prometheus selects them.
  podMonitors:
    enabled: false
    labels: {}
    # Such as 30s. Default: that of Prometheus.
    interval: ""
  rules:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar, which finds it by these labels.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
    # Default: the release's.
    namespace: ""

# `helm test` runs one short job, in the release's namespace.
test:
  model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  # Keep it under Helm's --timeout, which is 5 minutes.
  timeoutSeconds: 240
