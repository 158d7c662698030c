//! Tells kubelet about GPUs, and relays tasks to their workers.
