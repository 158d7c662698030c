# One worker splits the model across four GPUs of one node, on the chart's default runtime, vLLM.
# Without gpusPerWorker, it gets the fewest GPUs that fit the model.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata:
  name: several-gpus
spec:
  model:
    uri: hf://Qwen/Qwen2.5-72B-Instruct
  gpusPerWorker: 4
  input:
    prompts:
      - Explain tensor parallelism in two sentences.
