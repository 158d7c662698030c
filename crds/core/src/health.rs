//! The rules of a device's health that the device plugin applies and the operator relies on.

use std::time::Duration;

/// This many device failures in a row make a device Degraded.
pub const FAILURES_TO_DEGRADE: u32 = 3;

/// How long a device remembers that a model ran out of its memory.
pub const OOM_LIFETIME: Duration = Duration::from_mins(10);

/// The most out-of-memory errors that one device remembers.
pub const MAX_RECENT_OOMS: usize = 16;
