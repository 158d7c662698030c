//! The CUDA path.
