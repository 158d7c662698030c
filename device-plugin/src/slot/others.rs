//! How much of a GPU's memory no worker could free.
//!
//! NVML lists processes, but by the host's pids under some drivers and the container's under others,
//! so a plugin in a pod cannot tell which is the worker. With no worker it need not: all that is used
//! is others'. With one, the figure stands until a reading rules it out. It never rises then, so a
//! worker cannot make its GPU look full. Admission measures for itself, and refuses what this misses.

use std::time::Instant;

use crate::nvml::Card;

/// A worker's CUDA context, which it cannot measure, takes no more than this.
const MAX_CONTEXT_BYTES: u64 = 1 << 30;

/// What Warmset holds of the GPU.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ours {
    Nothing,
    /// An idle worker has a context, and this much besides.
    Steady(u64),
    Unknown,
}

pub struct Others {
    pub bytes: u64,
    ours: Option<Ours>,
    /// When `ours` last changed. A reading from before then is of no use.
    changed: Option<Instant>,
}

impl Others {
    pub fn new(stored_bytes: u64) -> Self {
        Self {
            bytes: stored_bytes,
            ours: None,
            changed: None,
        }
    }

    pub fn update(&mut self, card: &Card, read_at: Instant, ours: Ours, now: Instant) {
        if self.ours.replace(ours).is_some_and(|before| before != ours) {
            self.changed = Some(now);
        }
        let is_fresh = self.changed.is_none_or(|changed| read_at > changed);
        let used_bytes = (card.memory_total_bytes).saturating_sub(card.memory_free_bytes);
        self.bytes = match ours {
            Ours::Nothing if is_fresh => used_bytes,
            Ours::Steady(bytes) if is_fresh && self.bytes > used_bytes.saturating_sub(bytes) => {
                used_bytes.saturating_sub(bytes.saturating_add(MAX_CONTEXT_BYTES))
            }
            _ => self.bytes.min(used_bytes),
        };
    }
}
