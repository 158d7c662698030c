  # With the private engine, this continues ../kind.yaml. There is no image of CoreDNS or kindnet.
  - |
    kind: InitConfiguration
    skipPhases: [preflight, addon/coredns]
  - |
    kind: ClusterConfiguration
    etcd: {local: {imageTag: 3.5.16-0}}
  # Root may lack CAP_SYS_RESOURCE, which kubelet's defaults need.
  - |
    kind: KubeletConfiguration
    oomScoreAdj: 0
    maxOpenFiles: 20000
networking:
  disableDefaultCNI: true
