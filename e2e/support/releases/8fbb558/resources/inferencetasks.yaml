apiVersion: v1
items:
- apiVersion: warmset.dev/v1alpha1
  kind: InferenceTask
  metadata:
    creationTimestamp: "2026-12-31T17:23:32Z"
    generation: 1
    name: batch-619fb8dd36e3-3
    namespace: team
    ownerReferences:
    - apiVersion: warmset.dev/v1alpha1
      controller: true
      kind: InferenceJob
      name: batch
      uid: 78b5cb9e-9a45-4915-b116-bb89e35facaf
    resourceVersion: "788"
    uid: 567d8194-1bba-4cfc-aed7-ee756974309d
  spec:
    attempt: 3
    gpus:
    - warmset-worker.0
    node: warmset-worker
    profile:
      claims:
      - name: data
        writable: true
    why: 'Fastest: it should finish in 15.8 s; its worker holds the model'
    work:
      batch:
        ifExists: Fail
        input: pvc://data/in.jsonl
        jobUid: 78b5cb9e-9a45-4915-b116-bb89e35facaf
        output: pvc://data/out.jsonl
        step:
          run:
            pinned:
              inputVersion: bd7a5714e82b35c5
              modelRevision: f328c823c78485d2b752cbbed0bb5d859b5479db
              requests: 96
            range:
              end: 96
              first: 32
      model: hf://test/micro
      parameters: {}
      prompts: []
      requestTimeoutSeconds: 600
    worker: warmset-worker-beea82a2f052
  status:
    batch:
      concurrency: 48
      skipped: 0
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
    loadSeconds: 0.000187901
    loadedFrom: Gpu
    model:
      contextLength: 8192
      revision: f328c823c78485d2b752cbbed0bb5d859b5479db
    requests:
      completed: 56
      failed: 0
      total: 64
    stage: Generating
    start: Warm
    usage:
      completionTokens: 112
      gpuSeconds: 4.970585616
      promptTokens: 896
kind: List
metadata:
  resourceVersion: ""
