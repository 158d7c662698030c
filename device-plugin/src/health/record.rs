//! The faults of the node's devices, kept on disk so that a restart forgets none.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::warn;

use super::checks::Cause;
use super::faults::Faults;
use crate::state_dir::record;

const VERSION: u32 = 1;
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Default, Serialize, Deserialize)]
struct Stored {
    /// By UUID, so that a fault follows its GPU to another slot, and a new card starts clean.
    devices: BTreeMap<String, Faults>,
}

#[derive(Clone)]
pub struct FaultRecord {
    path: PathBuf,
    stored: watch::Sender<Stored>,
}

impl FaultRecord {
    /// If the file cannot be read, any of `gpus` may have had a fault, so each must pass a probe.
    pub fn load<'a>(
        path: PathBuf,
        gpus: impl Iterator<Item = &'a str>,
        boot_time: Timestamp,
    ) -> Self {
        let mut stored = record::load(&path, VERSION).unwrap_or_else(|error| {
            warn!("cannot read {}, so it is reset: {error:#}", path.display());
            let mut suspect = Faults::default();
            suspect.raise(Cause::UnreadableRecord, Timestamp::now());
            let devices = gpus.map(|uuid| (uuid.to_owned(), suspect.clone()));
            Stored {
                devices: devices.collect(),
            }
        });
        for faults in stored.devices.values_mut() {
            faults.note_boot(boot_time);
        }
        Self {
            path,
            stored: watch::Sender::new(stored),
        }
    }

    pub fn get(&self, device: &str) -> Faults {
        let stored = self.stored.borrow();
        stored.devices.get(device).cloned().unwrap_or_default()
    }

    pub fn set(&self, device: &str, faults: &Faults) {
        self.stored.send_if_modified(|stored| {
            let has_changed = stored.devices.get(device).unwrap_or(&Faults::default()) != faults;
            if has_changed {
                stored.devices.insert(device.to_owned(), faults.clone());
            }
            has_changed
        });
    }

    /// Writes each change from now on, off the slots' thread, which a busy disk must not stall.
    pub fn keep_saved(&self) -> impl Future<Output = Infallible> + use<> {
        let (this, mut changes) = (self.clone(), self.stored.subscribe());
        async move {
            loop {
                changes.changed().await.expect("this task holds a sender");
                let (path, stored) = (this.path.clone(), changes.borrow_and_update().clone());
                let saved = spawn_blocking(move || record::save(&path, VERSION, &stored)).await;
                if let Err(error) = saved.unwrap_or_else(|panic| Err(panic.into())) {
                    warn!("cannot write {}: {error}; retrying", this.path.display());
                    changes.mark_changed();
                    sleep(RETRY_INTERVAL).await;
                }
            }
        }
    }
}

/// When the node last booted, which resets every GPU.
pub fn boot_time() -> Timestamp {
    Timestamp::now() - SignedDuration::from_secs(rustix::system::sysinfo().uptime)
}
