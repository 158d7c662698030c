//! Decides whether a device may take work.
//!
//! ```text
//!             three failed tasks in a row           an XID, an ECC error, a lost device
//!  Degraded ◀──────────────────────────── in service ──────────────────────────────▶ Unhealthy
//!           ────────────────────────────▶            ◀──────────────────────────────
//!             the cooldown ends                       a probe passes, or an admin clears it
//! ```
//!
//! Only the driver can make a GPU Unhealthy, through the `checks`. Failed tasks are reported by a
//! tenant's worker, which is not trusted, so they can only make it Degraded for a while: `blame` says
//! which of them count. Both end up in the device's [`Faults`], which the `record` keeps on disk.
//!
//! # Adding a health check
//!
//! Everything goes in `checks.rs`:
//!
//! 1. Add a variant to [`Cause`], with its reason code and its message.
//! 2. Return it from `check_reading` if it shows in a value that is polled, or from `check_event` if
//!    the driver sends an event. To poll a new value, add a field to `nvml::Card`.
//!
//! Then describe the reason code in docs/troubleshooting.md. The `Gpu` status, kubelet, the metrics
//! and recovery need no change. If the recovery test should look for the same problem, add a step to
//! `probe/command.rs`.

mod blame;
mod checks;
mod device;
mod faults;
mod options;
mod probe;
mod record;
#[cfg(test)]
mod tests;
mod xid;

pub use blame::Finding;
pub use checks::{Alarm, Alarms, Cause, check_event};
pub use device::DeviceHealth;
pub use faults::{DEVICE_MISSING, Faults, Outage};
pub use options::{Options, Timeouts};
pub use probe::{probe, run_probe};
pub use record::{FaultRecord, boot_time};
