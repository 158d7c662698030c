# A file of requests on a PersistentVolumeClaim. First copy requests.jsonl to a claim named data, in
# the job's namespace. A ReadWriteOnce claim keeps the job on one node.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata: {name: reviews}
spec:
  model: {uri: "hf://HuggingFaceTB/SmolLM2-135M-Instruct"}
  input: {uri: "pvc://data/requests.jsonl"}
  output: {uri: "pvc://data/answers.jsonl", ifExists: Replace}
  parameters: {maxTokens: 128}
  parallelism: 2
