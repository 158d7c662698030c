//! The pods that the operator creates, and what their status means.

pub mod check_pod;
pub mod overrides;
pub mod runtime_pod;
pub mod template;
pub mod tolerations;
pub mod worker_pod;
