apiVersion: v1
items:
- apiVersion: warmset.dev/v1alpha1
  kind: InferenceRuntime
  metadata:
    annotations:
      helm.sh/hook: post-install,post-upgrade,post-rollback
      meta.helm.sh/release-name: warmset
      meta.helm.sh/release-namespace: warmset-system
    creationTimestamp: "2026-12-31T17:21:45Z"
    generation: 1
    labels:
      app.kubernetes.io/component: runtime
      app.kubernetes.io/instance: warmset
      app.kubernetes.io/managed-by: Helm
      app.kubernetes.io/name: warmset
      app.kubernetes.io/version: 0.1.0
    name: llama-cpp
    resourceVersion: "527"
    uid: e70b15b4-94d5-4b85-bff3-a030f7b62475
  spec:
    canOffload: true
    command:
    - /app/llama-server
    - --model
    - $(modelPath)
    - --alias
    - $(modelName)
    - --host
    - 127.0.0.1
    - --port
    - $(port)
    - --parallel
    - $(concurrency)
    - --no-kv-unified
    - --cache-ram
    - "0"
    - --temp
    - "1"
    - --top-k
    - "0"
    - --top-p
    - "1"
    - --min-p
    - "0"
    - --offline
    - --no-ui
    - --no-slots
    concurrency: 8
    env:
      LLAMA_ARG_CTX_SIZE: "32768"
    footprint:
      overheadMiB: 2048
    image: localhost/llama-server:conda
    oomPatterns:
    - out of memory
    - failed to allocate
    - unable to allocate
    workloads:
    - LlmInference
kind: List
metadata:
  resourceVersion: ""
