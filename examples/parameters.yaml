# Sets a system message and sampling parameters for all of the prompts.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata:
  name: parameters
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct@main
  input:
    prompts:
      - What is the capital of Japan?
      - What is the largest planet?
      - What do bees make?
  parameters:
    system: Answer in one short sentence.
    maxTokens: 32
    temperature: 0.2
    topP: 0.9
    seed: 7
    stop: ["\n"]
