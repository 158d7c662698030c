apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata: {name: hello}
spec:
  model: {uri: "hf://HuggingFaceTB/SmolLM2-135M-Instruct"}
  input: {prompts: ["What is the capital of France?"]}
