# Runs a batch file from S3 on up to four GPUs. First copy requests.jsonl to the bucket, and run:
#   kubectl create secret generic s3-keys --from-literal=AWS_REGION=... \
#       --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
# Add AWS_ENDPOINT_URL for a server other than Amazon's. To use workload identity, set
# serviceAccountName instead of secretName.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata: {name: nightly}
spec:
  model: {uri: "hf://HuggingFaceTB/SmolLM2-135M-Instruct"}
  input: {uri: "s3://my-bucket/requests.jsonl"}
  output: {uri: "s3://my-bucket/answers.jsonl"}
  secretName: s3-keys
  parallelism: 4
  maxFailedPercent: 1
  activeDeadlineSeconds: 28800
