workloads: [LlmInference, Embedding]
command:
  - vllm
  - serve
  - $(modelPath)
  - --served-model-name=$(modelName)
  - --host=127.0.0.1
  - --port=$(port)
  - --max-num-seqs=$(concurrency)
  # As much as fits, unless the job says how much: the last one counts.
  - --max-model-len=auto
  - --max-model-len=$(contextLength)
  - --quantization=$(quantization)
  - --gpu-memory-utilization=$(memoryFraction)
  - --cpu-offload-gb=$(offloadGiB)
  # The worker adds the model's own sampling settings to each request. The rest are OpenAI's defaults.
  - --generation-config=vllm
  - --no-enable-log-requests
  # A line for each request would bury the cause of a crash.
  - --disable-uvicorn-access-log
env:
  HF_HUB_OFFLINE: "1"
  VLLM_NO_USAGE_STATS: "1"
concurrency: 256
memory: 16Gi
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
