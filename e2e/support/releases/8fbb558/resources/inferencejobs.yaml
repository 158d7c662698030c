apiVersion: v1
items:
- apiVersion: warmset.dev/v1alpha1
  kind: InferenceJob
  metadata:
    annotations:
      kubectl.kubernetes.io/last-applied-configuration: |
        {"apiVersion":"warmset.dev/v1alpha1","kind":"InferenceJob","metadata":{"annotations":{},"name":"batch","namespace":"team"},"spec":{"input":{"uri":"pvc://data/in.jsonl"},"model":{"uri":"hf://test/micro"},"output":{"uri":"pvc://data/out.jsonl"}}}
    creationTimestamp: "2026-12-31T17:23:24Z"
    generation: 1
    name: batch
    namespace: team
    resourceVersion: "779"
    uid: 78b5cb9e-9a45-4915-b116-bb89e35facaf
  spec:
    input:
      uri: pvc://data/in.jsonl
    model:
      uri: hf://test/micro
    output:
      uri: pvc://data/out.jsonl
  status:
    attempts:
    - endedAt: "2026-12-31T17:23:29Z"
      gpus:
      - warmset-worker.0
      number: 1
      placedAt: "2026-12-31T17:23:24Z"
      reason: Succeeded
      step: Prepare
      why: 'Fastest: it should finish in 4.6 s; its idle worker has another runtime,
        Secret, service account or claims, and is replaced'
      worker: warmset-worker-beea82a2f052
    - endedAt: "2026-12-31T17:23:32Z"
      gpus:
      - warmset-worker.0
      loadSeconds: 0.852
      number: 2
      placedAt: "2026-12-31T17:23:29Z"
      reason: Succeeded
      start: Cold
      step: Run 0..32
      why: 'Fastest: it should finish in 23.9 s; its worker holds no model'
      worker: warmset-worker-beea82a2f052
    - gpus:
      - warmset-worker.0
      loadSeconds: 0
      number: 3
      placedAt: "2026-12-31T17:23:32Z"
      start: Warm
      step: Run 32..96
      why: 'Fastest: it should finish in 15.8 s; its worker holds the model'
      worker: warmset-worker-beea82a2f052
    batch:
      counted:
      - 2
      done:
      - end: 32
        first: 0
      failed: 0
      failuresInARow: 0
      lastTask: 3
      pinned:
        inputVersion: bd7a5714e82b35c5
        modelRevision: f328c823c78485d2b752cbbed0bb5d859b5479db
        requests: 96
      retries: 0
    conditions:
    - lastTransitionTime: "2026-12-31T17:23:24Z"
      message: 'placed on warmset-worker.0: Fastest: it should finish in 4.6 s; its
        idle worker has another runtime, Secret, service account or claims, and is
        replaced'
      observedGeneration: 1
      reason: Placed
      status: "True"
      type: Placed
    - lastTransitionTime: "2026-12-31T17:23:24Z"
      message: answering the input's requests
      observedGeneration: 1
      reason: Generating
      status: "False"
      type: Complete
    model:
      contextLength: 8192
      footprint:
        cudaContextBytes: 0
        host:
          embeddingBytes: 33024
          fileBytes: 32168
          overheadBytes: 16833426
        kvBytesPerToken: 128
        maxContextLength: 8192
        weightBytes: 33152
        workspaceBytes: 601088
      revision: f328c823c78485d2b752cbbed0bb5d859b5479db
      variant:
        quality: 1
        uri: hf://test/micro
    phase: Running
    progress:
      expectedFinish: "2026-12-31T17:23:36Z"
      percent: 91
      requestsPerSecond: 17.893
      workers: 1
    requests:
      completed: 88
      failed: 0
      total: 96
    usage:
      completionTokens: 64
      gpuSeconds: 3.052
      promptTokens: 512
- apiVersion: warmset.dev/v1alpha1
  kind: InferenceJob
  metadata:
    annotations:
      kubectl.kubernetes.io/last-applied-configuration: |
        {"apiVersion":"warmset.dev/v1alpha1","kind":"InferenceJob","metadata":{"annotations":{},"name":"finished","namespace":"team"},"spec":{"input":{"prompts":["Hello","Goodbye"]},"model":{"uri":"hf://test/micro"},"parameters":{"maxTokens":4}}}
    creationTimestamp: "2026-12-31T17:23:21Z"
    generation: 1
    name: finished
    namespace: team
    resourceVersion: "713"
    uid: 8da2a949-f5c7-4e37-acd1-b9ed0d5a3907
  spec:
    input:
      prompts:
      - Hello
      - Goodbye
    model:
      uri: hf://test/micro
    parameters:
      maxTokens: 4
  status:
    attempts:
    - endedAt: "2026-12-31T17:23:23Z"
      gpus:
      - warmset-worker.0
      loadSeconds: 0.183
      number: 1
      placedAt: "2026-12-31T17:23:21Z"
      reason: Succeeded
      start: Cold
      why: 'Fastest: it should finish in 33.0 s; it is empty'
      worker: warmset-worker-bbb848175fd3
    conditions:
    - lastTransitionTime: "2026-12-31T17:23:21Z"
      message: 'placed on warmset-worker.0: Fastest: it should finish in 33.0 s; it
        is empty'
      observedGeneration: 1
      reason: Placed
      status: "True"
      type: Placed
    - lastTransitionTime: "2026-12-31T17:23:23Z"
      message: answered 2 of 2 prompts
      observedGeneration: 1
      reason: Succeeded
      status: "True"
      type: Complete
    model:
      contextLength: 8192
      footprint:
        cudaContextBytes: 0
        host:
          embeddingBytes: 33024
          fileBytes: 32168
          overheadBytes: 16833426
        kvBytesPerToken: 128
        maxContextLength: 8192
        weightBytes: 33152
        workspaceBytes: 601088
      revision: f328c823c78485d2b752cbbed0bb5d859b5479db
      variant:
        quality: 1
        uri: hf://test/micro
    phase: Succeeded
    requests:
      completed: 2
      failed: 0
      total: 2
    results:
    - finishReason: length
      index: 0
      text: |2-

        ���
    - finishReason: length
      index: 1
      text: "\x17���"
    usage:
      completionTokens: 8
      gpuSeconds: 0.191
      promptTokens: 48
- apiVersion: warmset.dev/v1alpha1
  kind: InferenceJob
  metadata:
    annotations:
      kubectl.kubernetes.io/last-applied-configuration: |
        {"apiVersion":"warmset.dev/v1alpha1","kind":"InferenceJob","metadata":{"annotations":{},"name":"waiting","namespace":"team"},"spec":{"input":{"prompts":["Hello"]},"model":{"uri":"hf://test/micro"},"parameters":{"maxTokens":4,"temperature":0.5},"priority":"Background"}}
    creationTimestamp: "2026-12-31T17:23:39Z"
    generation: 1
    name: waiting
    namespace: team
    resourceVersion: "787"
    uid: 231982d6-edcb-43bc-803f-4c660c8b3d32
  spec:
    input:
      prompts:
      - Hello
    model:
      uri: hf://test/micro
    parameters:
      maxTokens: 4
      temperature: 0.5
    priority: Background
  status:
    conditions:
    - lastTransitionTime: "2026-12-31T17:23:39Z"
      message: '0 of 2 GPUs can take the job: 1 busy, 1 marked unschedulable'
      observedGeneration: 1
      reason: NoGpuAvailable
      status: "False"
      type: Placed
    - lastTransitionTime: "2026-12-31T17:23:39Z"
      message: '0 of 2 GPUs can take the job: 1 busy, 1 marked unschedulable'
      observedGeneration: 1
      reason: NoGpuAvailable
      status: "False"
      type: Complete
    phase: Pending
    requests:
      completed: 0
      failed: 0
      total: 1
    usage:
      completionTokens: 0
      gpuSeconds: 0
      promptTokens: 0
kind: List
metadata:
  resourceVersion: ""
