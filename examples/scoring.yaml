# Scores how likely the model finds each text. Sum an output line's logprobs.token_logprobs to get
# its log-likelihood. First copy scoring.jsonl to a PVC named "data".
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata: {name: scoring}
spec:
  model: {uri: "hf://HuggingFaceTB/SmolLM2-135M-Instruct"}
  input: {uri: "pvc://data/scoring.jsonl"}
  output: {uri: "pvc://data/scores.jsonl", ifExists: Replace}
