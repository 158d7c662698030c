//! What the device plugin and a worker agree on.
