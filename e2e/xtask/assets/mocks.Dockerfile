# A product image, plus the libraries that NVIDIA's container runtime would mount into it.
ARG PRODUCT=scratch
FROM $PRODUCT
COPY . /
ENV LD_LIBRARY_PATH=/opt/mocks
# A runtime's worker ignores that variable, and also looks where a node's driver is mounted.
COPY opt/mocks/libnvidia-ml.so.1 /usr/local/nvidia/lib64/
# It asks NVML about its GPUs, and cannot see its node's file. The plugin's mount hides this one.
COPY opt/mocks/gpus.conf /var/lib/warmset/nvml.conf
# In the device plugin's state folder, so that a test can give each node its own GPUs.
ENV NVML_MOCK_CONFIG=/var/lib/warmset/nvml.conf
# A GPU's lock file is empty, and the one file of the GPU's own that reaches its worker. So a test
# writes a fault there. The second path is the same file, as the device plugin's probe sees it.
ENV CUDA_MOCK_FAULT_FILES=/run/warmset/device.lock:/var/lib/warmset/v1/locks/{}
# An emulated GPU's memory is the host's, and the probe fills it within the plugin's memory limit.
ARG GPU_MEMORY_BYTES=1073741824
ENV CUDA_MOCK_MEMORY_BYTES=$GPU_MEMORY_BYTES
