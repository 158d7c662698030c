apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata:
  name: quantized
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    # The BF16 weights are quantized while they load, and then take about half the memory.
    quantization: Q8_0
  input:
    prompts: ["What is the capital of Italy?"]
