# Runs a batch file from a PVC. First copy requests.jsonl to a PVC named "data":
# docs/guides/large-batch.md shows how. A ReadWriteOnce PVC keeps the job on one node.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata: {name: reviews}
spec:
  model: {uri: "hf://HuggingFaceTB/SmolLM2-135M-Instruct"}
  input: {uri: "pvc://data/requests.jsonl"}
  output: {uri: "pvc://data/answers.jsonl", ifExists: Replace}
  parameters: {maxTokens: 128}
  parallelism: 2
