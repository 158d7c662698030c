//! Decides whether a model fits in memory, and how much memory it may take. Both back ends and the
//! command line ask here, before any weights are fetched.
//!
//! ```text
//! GPU:   weights + KV cache + workspace + CUDA context  ≤  free memory
//! host:  110% of the files + 60% of the f32 embedding + overhead  ≤  90% of memory
//! ```
//!
//! On the CPU, the KV cache and the workspace count in the second line, and there is no first. On a
//! GPU the weights only pass through the host, so the second line has only the overhead. The files of
//! a model that is quantised while it loads count at their quantised size.
//!
//! Less is known of an external runtime's server. Each of its GPUs needs a share of the weights and
//! of the KV cache, and the runtime's overhead, unless it may offload some weights to host memory. Its
//! host memory is what the runtime's rule estimates. With no rule, it needs only its weights on a CPU.

mod demand;
mod host_memory;
mod supply;
#[cfg(test)]
mod tests;
mod verdict;

pub use self::demand::{Demand, ServerMemory};
pub use self::host_memory::HostMemory;
pub use self::supply::{Held, Supply};
pub use self::verdict::{Budget, Verdict};
