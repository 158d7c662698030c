apiVersion: v1
items:
- apiVersion: warmset.dev/v1alpha1
  kind: Gpu
  metadata:
    creationTimestamp: "2026-12-31T17:21:44Z"
    generation: 2
    name: warmset-control-plane.0
    ownerReferences:
    - apiVersion: v1
      kind: Node
      name: warmset-control-plane
      uid: 2dc5b398-422a-4a9a-b892-265291a760e6
    resourceVersion: "650"
    uid: 3552b8dc-82db-45b0-a8e3-cb4241322d52
  spec:
    node: warmset-control-plane
    slot: 0
    unschedulable: true
  status:
    maxResidentModels: 4
    product: CPU
    state: Idle
- apiVersion: warmset.dev/v1alpha1
  kind: Gpu
  metadata:
    annotations:
      warmset.dev/holder-uid: 37f4403c-1f2e-4c6e-869f-fcc7e9883323
    creationTimestamp: "2026-12-31T17:21:45Z"
    generation: 3
    name: warmset-worker.0
    ownerReferences:
    - apiVersion: v1
      kind: Node
      name: warmset-worker
      uid: edac9cb5-cdf6-4ef3-ac63-b9f77fcd2c15
    resourceVersion: "774"
    uid: ce5558d9-bca0-4ebd-8e90-8b8069b096ac
  spec:
    holder:
      namespace: team
      pod: warmset-worker-beea82a2f052
    node: warmset-worker
    slot: 0
  status:
    activeModel: hf://test/micro
    activeSince: "2026-12-31T17:23:32Z"
    maxResidentModels: 4
    product: CPU
    residentModels:
    - bytes: 33152
      revision: f328c823c78485d2b752cbbed0bb5d859b5479db
      tier: Gpu
      uri: hf://test/micro
    state: Generating
kind: List
metadata:
  resourceVersion: ""
