# Runs on llama.cpp. It needs the chart value runtimes.llama-cpp.enabled=true, and a PVC named
# "models" that holds the file. For a file on the Hub, use hf://org/name/file.gguf.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata: {name: llama-cpp}
spec:
  runtime: llama-cpp
  model: {uri: "pvc://models/smollm2-135m-Q8_0.gguf"}
  input:
    prompts: ["What is the capital of France?"]
  parameters: {maxTokens: 12, temperature: 0}
