# Embeds the texts in a batch file. First copy embeddings.jsonl to a PVC named "data":
# docs/guides/large-batch.md shows how.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata: {name: embeddings-file}
spec:
  workload: Embedding
  model: {uri: "hf://sentence-transformers/all-MiniLM-L6-v2"}
  input: {uri: "pvc://data/embeddings.jsonl"}
  output: {uri: "pvc://data/vectors.jsonl", ifExists: Replace}
