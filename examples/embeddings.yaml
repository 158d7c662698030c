# Embeds a few texts, and puts the vectors in status.results[].embedding. For more texts, see
# embeddings-file.yaml.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata:
  name: embeddings
spec:
  workload: Embedding
  model:
    uri: hf://sentence-transformers/all-MiniLM-L6-v2
  input:
    prompts:
      - How do I reset my password?
      - I have forgotten my login details.
      - Bees make honey from nectar.
