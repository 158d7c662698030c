apiVersion: v1
items:
- apiVersion: v1
  kind: Pod
  metadata:
    annotations:
      warmset.dev/gpu: warmset-worker.0
      warmset.dev/profile: '{"claims":[{"name":"data","writable":true}]}'
      warmset.dev/template: 76b7bc989891
    creationTimestamp: "2026-12-31T17:23:26Z"
    generation: 2
    labels:
      app.kubernetes.io/component: worker
      app.kubernetes.io/name: warmset
    name: warmset-worker-beea82a2f052
    namespace: team
    ownerReferences:
    - apiVersion: warmset.dev/v1alpha1
      controller: true
      kind: Gpu
      name: warmset-worker.0
      uid: ce5558d9-bca0-4ebd-8e90-8b8069b096ac
    resourceVersion: "754"
    uid: 37f4403c-1f2e-4c6e-869f-fcc7e9883323
  spec:
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
          - matchFields:
            - key: metadata.name
              operator: In
              values:
              - warmset-worker
    automountServiceAccountToken: false
    containers:
    - args:
      - serve
      env:
      - name: HF_ENDPOINT
        value: http://172.18.0.1:39679
      - name: WARMSET_LOG_FORMAT
        value: text
      - name: WARMSET_LOG_LEVEL
        value: info
      image: localhost/warmset/warmset-worker:dev-ea9d5bc37558f171
      imagePullPolicy: Never
      name: worker
      resources:
        limits:
          memory: 4Gi
          warmset.dev/gpu-0: "1"
        requests:
          cpu: 100m
          memory: 4Gi
          warmset.dev/gpu-0: "1"
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        readOnlyRootFilesystem: true
      terminationMessagePath: /dev/termination-log
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
      - mountPath: /mnt/claims/data
        name: claim-0
    dnsPolicy: ClusterFirst
    enableServiceLinks: false
    nodeName: warmset-worker
    preemptionPolicy: PreemptLowerPriority
    priority: 0
    restartPolicy: Never
    schedulerName: default-scheduler
    securityContext:
      fsGroup: 65532
      fsGroupChangePolicy: OnRootMismatch
      runAsGroup: 65532
      runAsNonRoot: true
      runAsUser: 65532
      seccompProfile:
        type: RuntimeDefault
    serviceAccount: default
    serviceAccountName: default
    terminationGracePeriodSeconds: 5
    tolerations:
    - effect: NoSchedule
      key: nvidia.com/gpu
      operator: Exists
    - effect: NoExecute
      key: node.kubernetes.io/not-ready
      operator: Exists
      tolerationSeconds: 300
    - effect: NoExecute
      key: node.kubernetes.io/unreachable
      operator: Exists
      tolerationSeconds: 300
    volumes:
    - name: claim-0
      persistentVolumeClaim:
        claimName: data
  status:
    conditions:
    - lastProbeTime: null
      lastTransitionTime: "2026-12-31T17:23:29Z"
      observedGeneration: 2
      status: "True"
      type: PodReadyToStartContainers
    - lastProbeTime: null
      lastTransitionTime: "2026-12-31T17:23:26Z"
      observedGeneration: 2
      status: "True"
      type: Initialized
    - lastProbeTime: null
      lastTransitionTime: "2026-12-31T17:23:29Z"
      observedGeneration: 2
      status: "True"
      type: Ready
    - lastProbeTime: null
      lastTransitionTime: "2026-12-31T17:23:29Z"
      observedGeneration: 2
      status: "True"
      type: ContainersReady
    - lastProbeTime: null
      lastTransitionTime: "2026-12-31T17:23:26Z"
      observedGeneration: 2
      status: "True"
      type: PodScheduled
    containerStatuses:
    - allocatedResources:
        cpu: 100m
        memory: 4Gi
        warmset.dev/gpu-0: "1"
      containerID: containerd://749866cd731d31b8d96a0cac68f4001a8002835042be5896bdf3c97984921ac3
      image: localhost/warmset/warmset-worker:dev-ea9d5bc37558f171
      lastState: {}
      name: worker
      ready: true
      resources:
        limits:
          memory: 4Gi
          warmset.dev/gpu-0: "1"
        requests:
          cpu: 100m
          memory: 4Gi
          warmset.dev/gpu-0: "1"
      restartCount: 0
      started: true
      state:
        running:
          startedAt: "2026-12-31T17:23:29Z"
      volumeMounts:
      - mountPath: /mnt/claims/data
        name: claim-0
    hostIP: 172.18.0.3
    hostIPs:
    - ip: 172.18.0.3
    observedGeneration: 2
    phase: Running
    podIP: 10.244.3.5
    podIPs:
    - ip: 10.244.3.5
    qosClass: Burstable
    startTime: "2026-12-31T17:23:26Z"
kind: List
metadata:
  resourceVersion: ""
