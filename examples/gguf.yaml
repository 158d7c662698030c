# Runs a GGUF file from a PVC named "models". For a file on the Hub, use hf://org/name/file.gguf.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata:
  name: gguf
spec:
  model:
    uri: pvc://models/smollm2-135m-Q4_K_M.gguf
  input:
    prompts: ["What is the capital of Japan?"]
