workloads: [LlmInference]
# --mem-fraction-static leaves out activations, so it is not $(memoryFraction). SGLang chooses it
# itself, as a share of the memory that is free.
command:
  - sglang
  - serve
  - --model-type=llm
  - --model-path=$(modelPath)
  - --served-model-name=$(modelName)
  - --host=127.0.0.1
  - --port=$(port)
  - --tp-size=$(gpus)
  - --max-running-requests=$(concurrency)
  - --context-length=$(contextLength)
  - --quantization=$(quantization)
  - --cpu-offload-gb=$(offloadGiB)
  # The worker adds the model's own sampling settings to each request. The rest are OpenAI's defaults.
  - --sampling-defaults=openai
  # A line for each request would bury the cause of a crash.
  - --log-level-http=warning
env:
  HF_HUB_OFFLINE: "1"
concurrency: 256
memory: 16Gi
sharedMemory: 2Gi
footprint: {overheadMiB: 3072}
# A seed has an effect only with --enable-deterministic-inference. The others have none.
unsupportedFields: [seed, best_of, suffix]
# Most chat templates drop a message whose role they do not know.
roleAliases: {developer: system}
canOffload: true
oomPatterns:
  - out of memory
  - Not enough memory
  - leave no GPU memory for the KV cache
