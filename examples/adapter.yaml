# Runs a LoRA adapter. It needs a PVC named "models" with the folder that PEFT's save_pretrained wrote.
# For an adapter on the Hub, use hf://org/name. All adapters of a base model share one copy of it.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata:
  name: adapter
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    adapter:
      uri: pvc://models/support-lora
  input:
    prompts: ["My parcel has not arrived."]
