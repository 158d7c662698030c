# The built-in engine runs no vision model, so this job goes to the chart's default runtime, vLLM.
# Copy vision.jsonl to the PVC `data` first. Each line has its image as a data URL.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata:
  name: vision
spec:
  model:
    uri: hf://HuggingFaceTB/SmolVLM-256M-Instruct
  input:
    uri: pvc://data/vision.jsonl
  output:
    uri: pvc://data/vision-answers.jsonl
