kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
    labels: {warmset.dev/enabled: "true"}
    extraMounts: [{hostPath: $VOLUMES, containerPath: /volumes}]
  - role: worker
    labels: {warmset.dev/enabled: "true"}
    extraMounts: [{hostPath: $VOLUMES, containerPath: /volumes}]
kubeadmConfigPatches:
  # The control-plane node takes work too.
  - |
    kind: InitConfiguration
    nodeRegistration: {taints: []}
  # On a busy machine a lone leader misses its renewal and exits, and etcd waits for the disk.
  - |
    kind: ClusterConfiguration
    controllerManager:
      extraArgs:
        leader-elect: "false"
        node-monitor-grace-period: 16s
        # By default nodes are checked every 5 s, and PVCs are bound every 15 s.
        node-monitor-period: 1s
        pvclaimbinder-sync-period: 1s
    scheduler: {extraArgs: {leader-elect: "false"}}
    etcd: {local: {extraArgs: {unsafe-no-fsync: "true"}}}
  # A stopped node, with the grace period above, and a node's devices are noticed sooner than usual.
  - |
    kind: KubeletConfiguration
    nodeLeaseDurationSeconds: 8
    nodeStatusUpdateFrequency: 2s
    nodeStatusReportFrequency: 5m
