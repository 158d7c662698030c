# First copy images.jsonl to a PVC named "data", and a pipeline's folder to a PVC named "models".
# Make the weights readable by user 65532, because diffusers saves them for their owner only.
# The PNG files go in a folder beside the output.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata: {name: images}
spec:
  runtime: diffusers
  workload: ImageGeneration
  model: {uri: "pvc://models/stable-diffusion-v1-5"}
  input: {uri: "pvc://data/images.jsonl"}
  output: {uri: "pvc://data/images-out.jsonl", ifExists: Replace}
