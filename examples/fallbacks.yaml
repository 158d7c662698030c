# Lists smaller variants that Warmset may run if the first choice does not fit or would wait.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata:
  name: fallbacks
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-360M-Instruct
    # Each quality is your own rating for this job. The first choice has quality 1.
    fallbacks:
      - {quantization: Q8_0, quality: 0.95}
      - {uri: "hf://HuggingFaceTB/SmolLM2-135M-Instruct", quality: 0.6}
    minQuality: 0.5
  input:
    prompts: ["What is the capital of Spain?"]
