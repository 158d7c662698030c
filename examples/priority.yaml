apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata:
  name: urgent
spec:
  # If no GPU is idle, this job preempts a Normal, Low or Background job, which continues later.
  priority: Critical
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    # A job preempts only where its model is known to fit, so give the size for the first run.
    gpuMemory: 2Gi
  input:
    prompts: ["What is the capital of Spain?"]
