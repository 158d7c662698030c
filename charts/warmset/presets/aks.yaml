# AKS with the driver that AKS installs. The default container runtime of those nodes is NVIDIA's.

devicePlugin:
  # This is the default, which `helm upgrade --reuse-values` would not bring.
  tolerations:
    - {operator: Exists, effect: NoSchedule}
  gpuNodes:
    - {key: kubernetes.azure.com/accelerator, operator: In, values: [nvidia]}

worker:
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: sku, value: gpu, effect: NoSchedule}
    # AKS taints every spot node pool.
    - {key: kubernetes.azure.com/scalesetpriority, value: spot, effect: NoSchedule}

# AKS chooses the driver, which may be older than the 580 that the default images need.
runtimes:
  vllm:
    image: docker.io/vllm/vllm-openai:v0.32.0-cu129
  sglang:
    image: docker.io/lmsysorg/sglang:v0.5.19-cu129
