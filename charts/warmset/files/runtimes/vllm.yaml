# For vLLM 0.32.0. Only a CPU slot has a $(cpuKvCacheGiB), so that selects the settings for a CPU.
workloads: [LlmInference, Embedding]
command:
  - vllm
  - serve
  - $(modelPath)
  - --served-model-name=$(modelName)
  - --host=127.0.0.1
  - --port=$(port)
  - --tensor-parallel-size=$(gpus)
  - --max-num-seqs=$(concurrency)
  # The last one counts, so vLLM chooses only if the worker has no context length for the model.
  - --max-model-len=auto
  - --max-model-len=$(contextLength)
  - --quantization=$(quantization)
  - --gpu-memory-utilization=$(memoryFraction)
  - --cpu-offload-gb=$(offloadGiB)
  - $(if:sleep)--enable-sleep-mode
  # Compiling for a CPU needs a C++ compiler, and most CPUs have no 16-bit arithmetic.
  - $(if:cpuKvCacheGiB)--enforce-eager
  - $(if:cpuKvCacheGiB)--dtype=float32
  # The worker adds the model's own sampling settings to each request. The rest are OpenAI's defaults.
  - --generation-config=vllm
  - --no-enable-log-requests
  # A line for each request would bury the cause of a crash.
  - --disable-uvicorn-access-log
env:
  HF_HUB_OFFLINE: "1"
  VLLM_NO_USAGE_STATS: "1"
  # All of its processes are in one pod.
  VLLM_HOST_IP: 127.0.0.1
  # It serves /sleep and /wake_up only in this mode.
  VLLM_SERVER_DEV_MODE: $(sleep)
  VLLM_CPU_KVCACHE_SPACE: $(cpuKvCacheGiB)
  # The pod shares the node's cores, so its threads must not be bound to some of them.
  VLLM_CPU_OMP_THREADS_BIND: $(if:cpuKvCacheGiB)nobind
  VLLM_CACHE_ROOT: $(compileCache)/vllm
  TRITON_CACHE_DIR: $(compileCache)/triton
  TORCHINDUCTOR_CACHE_DIR: $(compileCache)/inductor
concurrency: 256
# The API server and the scheduler, a process for each GPU, and the weights that are being read.
hostMemory: {baseMiB: 3072, perGpuMiB: 2048, weightsPercent: 25}
sleep: {path: "/sleep?level=1", wakePath: /wake_up}
sharedMemory: 2Gi
footprint: {overheadMiB: 3072}
# It has dropped this field, and ignores those that it does not know.
unsupportedFields: [best_of]
canOffload: true
readsGguf: false
oomPatterns:
  - out of memory
  - not enough GPU memory
  - less than desired GPU memory utilization
  - No available memory for the cache blocks
  - larger than the available KV cache memory
  - exceeds available Mamba cache blocks
  - less than requested memory for kv
