# GKE Standard, with Google's own driver installer and device plugin.

devices:
  # GKE has no NVIDIA container runtime.
  injection: host-driver
  driverDir: /home/kubernetes/bin/nvidia

devicePlugin:
  # This is the default, which `helm upgrade --reuse-values` would not bring.
  tolerations:
    - {operator: Exists, effect: NoSchedule}
  gpuNodes:
    - {key: cloud.google.com/gke-accelerator, operator: Exists}

worker:
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    # GKE taints its Arm nodes.
    - {key: kubernetes.io/arch, value: arm64, effect: NoSchedule}

# GKE chooses the driver, which may be older than the 580 that the default images need.
runtimes:
  vllm:
    image: docker.io/vllm/vllm-openai:v0.32.0-cu129
  sglang:
    image: docker.io/lmsysorg/sglang:v0.5.19-cu129
