# Runs a new revision of your own model, so replace the URI. A worker that holds an earlier revision
# loads the new weights in place. status.model.revision shows the commit that ran.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata:
  name: new-revision
spec:
  model:
    uri: hf://my-org/my-model@v2
  input:
    prompts: ["What is the capital of Kenya?"]
