//! Doubles of NVIDIA's driver libraries, for machines with no GPU.
