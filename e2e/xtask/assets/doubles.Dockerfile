# A product image, plus the libraries that NVIDIA's container runtime would mount into it.
ARG PRODUCT=scratch
FROM $PRODUCT
COPY . /opt/doubles/
ENV LD_LIBRARY_PATH=/opt/doubles
# In the device plugin's state folder, so that a test can give each node its own GPUs.
ENV NVML_DOUBLE_CONFIG=/var/lib/warmset/nvml.conf
