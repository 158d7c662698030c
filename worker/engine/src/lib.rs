//! Language-model inference on CUDA and CPU.
