// The kernel sources of the engine and of the device plugin's probe, unchanged.
#include "plain.cu"
#include "probe.cu"
#include "tensor.cu"
