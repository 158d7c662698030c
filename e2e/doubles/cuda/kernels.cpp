// The engine's own kernel sources, unchanged.
#include "plain.cu"
#include "tensor.cu"
