//! The device plugin runs on every GPU node. It tells kubelet and the API server about the node's
//! GPUs, and relays tasks to the workers that hold them.
//!
//! ```text
//!  NVML ───────▶ discovery ───┐           ┌─▶ allocation ◀─▶ kubelet
//!  disk ◀──────▶ model_cache ─┼─▶ slot ◀──┼─▶ api ─────────▶ Gpu status, task status
//!  Gpus, tasks ─▶ api ────────┘     │     └─▶ session ◀────▶ worker
//!                                 health
//! ```
//!
//! Each device on the node has a numbered *slot*, and a `Gpu` object that is named after it. The
//! operator leases the `Gpu` to a worker and binds the worker's pod. kubelet then asks the plugin to
//! allocate the device, the worker connects to a unix socket, and the plugin hands it its tasks and
//! stores its reports. In shared allocation kubelet chooses the GPU first. The plugin reports that choice,
//! and the lease follows it. A worker that holds several slots has all of their leases, and one socket.
//!
//! Every decision about a slot is made by [`NodeState`], which does no I/O and reads no clock. The
//! operator's simulation runs that same code. Only the slot numbers and the devices' faults are kept
//! on disk. After a restart, the API server, the workers and the model caches supply the rest.
//!
//! Each module imports only from those below it:
//!
//! | module | holds |
//! | --- | --- |
//! | `node` | the `serve` command, which starts everything else |
//! | `slot` | the state machine that joins the devices to their workers, and the loop that drives it |
//! | `allocation`, `metrics` | the resources that kubelet sees; the metrics that Prometheus sees |
//! | `session` | the conversation with one worker: its socket, its tasks and its watchdog |
//! | `discovery` | which devices the node has, which of them Warmset may offer, and in which mode |
//! | `health` | the health checks, each device's faults, and the probe that tests for recovery |
//! | `model_cache` | the disk budget that all namespaces' model caches share |
//! | `pod_resources` | which pod holds which device, according to kubelet |
//! | `api`, `nvml`, `state_dir` | access to the API server, NVIDIA's driver and the node's state folder |

mod allocation;
mod api;
mod clock;
mod discovery;
#[cfg(test)]
mod fixtures;
mod health;
mod metrics;
mod model_cache;
mod node;
mod nvml;
mod pod_resources;
#[cfg(test)]
mod releases;
mod session;
mod slot;
mod state_dir;
mod unix_socket;

pub use api::{Outcome, Write};
pub use clock::Now;
pub use discovery::{GpuAllocation, Occupant, discover};
pub use health::{Alarm, Alarms, Cause, Faults, Timeouts, probe};
pub use node::{Options, serve};
pub use nvml::Card;
pub use slot::{NodeState, View};
