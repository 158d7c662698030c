# An admin applies this once. Set the image to the one that you built from the Dockerfile here.
apiVersion: warmset.dev/v1alpha1
kind: InferenceRuntime
metadata: {name: diffusers}
spec:
  image: example.com/diffusers-server:1
  workloads: [ImageGeneration, VideoGeneration]
  command:
    - python
    - /usr/local/src/server.py
    - --model=$(modelPath)
    - --name=$(modelName)
    - --port=$(port)
    - --device=$(device)
    - --offload-gib=$(offloadGiB)
    - --text-encoder=$(textEncoder)
    - --transformer=$(transformer)
    - --vae=$(vae)
  env: {HF_HUB_OFFLINE: "1"}
  # Every component passes through host memory, and an offloaded one stays there.
  memory: 32Gi
  # File size is a poor estimate here: weights are often float32, and activations can be larger.
  footprint: {from: Measured}
  canOffload: true
  requestSeconds: 3600
  # The server's log has a line for each step, and contains no prompts.
  showLog: true
