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
  # A forced tool call needs some parser. Hermes's accepts any tokenizer, and leaves a request with no
  # tools alone. The last one counts.
  - --enable-auto-tool-choice
  - --tool-call-parser=hermes
  - --tool-call-parser=$(toolParser)
  - --reasoning-parser=$(reasoningParser)
  - $(if:adapterPath)--enable-lora
  - --lora-modules=$(adapterName)=$(adapterPath)
  - --max-lora-rank=$(adapterRank)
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
# It ignores these, as it does any field that it does not know.
unsupportedFields: [best_of, extra_body, functions, function_call]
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
# For each of the two parsers, the first rule that applies and names one wins. Several tool parsers
# stop the server unless the tokenizer has their tokens, and most reasoning parsers assume that the
# model reasons. So a rule asks for the template's own markup wherever a family has exceptions.
parsers:
  - {modelTypes: [gpt_oss], tools: openai, reasoning: openai_gptoss}
  - {templateContains: "<|tool_call>", tools: gemma4}
  - {modelTypes: [gemma4, gemma4_text, gemma4_unified], templateContains: "<|channel>", reasoning: gemma4}
  - {templateContains: "<start_function_call>", tools: functiongemma}
  # DeepSeek. The distilled models reason as R1 does, but lack its tokens for tools.
  - {modelTypes: [deepseek_v41], tools: deepseek_v41, reasoning: deepseek_v41}
  - {modelTypes: [deepseek_v4], tools: deepseek_v4, reasoning: deepseek_v4}
  - modelTypes: [deepseek_v3, deepseek_v32]
    templateContains: thinking is defined
    tools: deepseek_v31
    reasoning: deepseek_v3
  - {modelTypes: [deepseek_v32], tools: deepseek_v32, reasoning: deepseek_v3}
  - {modelTypes: [deepseek_v3], templateContains: "<｜tool▁calls▁begin｜>", tools: deepseek_v3}
  - {templateContains: '<｜Assistant｜><think>\n', reasoning: deepseek_r1}
  - {modelTypes: [kimi_k3], tools: kimi_k3, reasoning: kimi_k3}
  - {templateContains: "<|tool_calls_section_begin|>", tools: kimi_k2}
  - {modelTypes: [kimi_k2, kimi_k25], templateContains: "<think>", reasoning: kimi_k2}
  - modelTypes: [glm4_moe, glm4_moe_lite, glm4v_moe, glm46v, glm_moe_dsa, glm5_next]
    templateContains: "<arg_key>"
    tools: glm47
    reasoning: glm47
  - {templateContains: "<arg_key>", tools: glm47}
  - {modelTypes: [minimax_m2], tools: minimax_m2, reasoning: minimax_m2}
  - {modelTypes: [seed_oss], tools: seed_oss}
  # Qwen reasons if its template opens the reasoning, or does so unless it is told not to.
  - modelTypes: [qwen3, qwen3_moe, qwen3_next, qwen3_5, qwen3_5_moe, qwen3_5_text, qwen3_5_moe_text]
    templateContains: enable_thinking is defined and enable_thinking is false
    reasoning: qwen3
  - modelTypes: [qwen2, qwen3, qwen3_moe, qwen3_next, qwen3_vl, qwen3_vl_moe]
    templateContains: assistant\n<think>\n'
    reasoning: qwen3
  - {templateContains: "<parameter=", tools: qwen3_coder}
  - {modelTypes: [llama4, llama4_text], tools: llama4_pythonic}
  - {modelTypes: [llama, mllama], templateContains: "<|start_header_id|>ipython", tools: llama3_json}
  - {modelTypes: [mistral3, mistral4, ministral3], templateContains: "[THINK]", reasoning: mistral}
  - {modelTypes: [mistral3, mistral4, ministral3], tools: mistral}
  - {modelTypes: [mistral, mixtral, ministral], templateContains: "[TOOL_CALLS]", tools: mistral}
  - {modelTypes: [granite, granitemoe], templateContains: "<|tool_call|>", tools: granite}
  - {modelTypes: [granite, granitemoehybrid], templateContains: "<tool_call>", tools: granite4}
  # Phi-4-mini's own template never shows the model a request's tools. One that does asks for this.
  - {modelTypes: [phi3], templateContains: functools, tools: phi4_mini_json}
  # Qwen 2.5 and 3, SmolLM3, Hermes, and many others.
  - {templateContains: "<tool_call>", tools: hermes}
