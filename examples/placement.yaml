# Chooses a GPU with a custom expression, and deletes the job a day after it ends.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata:
  name: placement
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  input:
    prompts: ["What is the capital of Italy?"]
  placement:
    # Prefer a GPU that holds the model, and otherwise the one with the highest compute capability.
    policy: Custom
    expression: "gpu.warm ? 100.0 : gpu.computeCapability"
    nodeSelector:
      kubernetes.io/os: linux
    tolerations:
      - {key: example.com/spot, operator: Exists, effect: NoSchedule}
  ttlSecondsAfterFinished: 86400
