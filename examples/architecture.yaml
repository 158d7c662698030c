# Runs a Qwen model. Warmset reads the architecture from the model's config.json, so only the URI
# changes. docs/engine.md lists the supported architectures.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata:
  name: qwen
spec:
  model:
    uri: hf://Qwen/Qwen2.5-0.5B-Instruct
  input:
    prompts: ["What is the capital of Canada?"]
