# First copy video.jsonl to a PVC named "data". The MP4 file goes in a folder beside the output.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata: {name: video}
spec:
  runtime: diffusers
  workload: VideoGeneration
  model: {uri: "hf://Wan-AI/Wan2.1-T2V-1.3B-Diffusers"}
  input: {uri: "pvc://data/video.jsonl"}
  output: {uri: "pvc://data/video-out.jsonl", ifExists: Replace}
  # The text encoder has most of this model's weights, and runs only once for each video.
  placement:
    components: {textEncoder: Cpu}
