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
    # A GPU that holds the model, or else the newest one.
    policy: Custom
    expression: "gpu.warm ? 100.0 : gpu.computeCapability"
    nodeSelector:
      kubernetes.io/os: linux
    tolerations:
      - {key: example.com/spot, operator: Exists, effect: NoSchedule}
  ttlSecondsAfterFinished: 86400
