# Runs a weighted average of two checkpoints: 75% of the first and 25% of the second. It needs a PVC
# named "models" that holds both.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata:
  name: blend
spec:
  model:
    uri: pvc://models/checkpoint-2000
    blend:
      uri: pvc://models/checkpoint-1000
      alpha: 0.25
  input:
    prompts: ["What is the capital of Peru?"]
