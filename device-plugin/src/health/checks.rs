//! The health checks: each way in which the driver can show that a GPU has a hardware fault.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::xid;
use crate::nvml::{Card, Event};

/// Checks an event from the driver.
pub fn check_event(event: Event, ignored_xids: &[u64]) -> Option<Cause> {
    match event {
        Event::Xid(xid) => (!ignored_xids.contains(&xid)).then_some(Cause::Xid(xid)),
        Event::UncorrectableEcc => Some(Cause::Ecc),
    }
}

/// Checks the latest poll of a GPU. The same reading may be checked more than once.
///
/// The ECC count reveals errors that no event reported, such as those while the plugin was down.
pub fn check_reading(card: &Card, last: &mut Counters) -> Option<Cause> {
    let count = card.uncorrected_ecc_errors.unwrap_or(last.ecc_errors);
    (count > std::mem::replace(&mut last.ecc_errors, count)).then_some(Cause::Ecc)
}

/// The driver's counters as they were last read, so that a check can tell when one rises. They are
/// stored with the device's faults.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Counters {
    ecc_errors: u64,
}

/// Why a GPU is Unhealthy. The variants' names are stored in the node's record of faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Cause {
    Xid(u64),
    Ecc,
    /// A poll failed because the GPU has fallen off the bus.
    Lost,
    /// The record of faults was unreadable, so the GPU may have had any of the others.
    UnreadableRecord,
}

impl Cause {
    /// Such a GPU is not probed until its node has rebooted.
    pub fn needs_reset(self) -> bool {
        matches!(self, Self::Xid(number) if xid::needs_reset(number))
    }

    /// The reason code in the `Gpu`'s status.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Xid(_) => "XidError",
            Self::Ecc => "EccError",
            Self::Lost => "DeviceLost",
            Self::UnreadableRecord => "FaultRecordUnreadable",
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Xid(xid) => write!(f, "the driver reported XID {xid}"),
            Self::Ecc => write!(f, "the driver reported an uncorrectable ECC error"),
            Self::Lost => write!(f, "the driver lost the GPU"),
            Self::UnreadableRecord => write!(f, "the node's record of faults could not be read"),
        }
    }
}

/// A fault that the device monitor has seen, on its way to the GPU's slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alarm {
    pub cause: Cause,
    pub time: Timestamp,
}

/// The latest alarms since the plugin started, by [`Alarm::key`].
pub type Alarms = BTreeMap<(String, bool), Alarm>;

impl Alarm {
    /// An alarm that needs a reset has its own key, so that a milder one cannot overwrite it.
    pub fn key(&self, uuid: &str) -> (String, bool) {
        (uuid.to_owned(), self.cause.needs_reset())
    }
}
