//! What a slot asks of the API server, and how often.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::ResourceExt;
use warmset_core::Report;
use warmset_crds::{Gpu, GpuStatus, InferenceTask};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(10);

/// A write. It holds only for the version of the object that it carries.
#[derive(Debug)]
pub enum Write {
    CreateGpu,
    DeleteGpu(Arc<Gpu>),
    GpuStatus(Arc<Gpu>, GpuStatus),
    TaskStatus(Arc<InferenceTask>, Report),
}

#[derive(Debug)]
pub enum Outcome {
    /// The object was created or deleted.
    Done,
    /// The `Gpu` as it is now stored.
    Gpu(Arc<Gpu>),
    /// The task as it is now stored.
    Task(Arc<InferenceTask>),
    /// Another try may work.
    Failed,
    /// The server will never store this report.
    Refused,
}

impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CreateGpu => write!(f, "create the Gpu"),
            Self::DeleteGpu(_) => write!(f, "delete the Gpu"),
            Self::GpuStatus(..) => write!(f, "write the Gpu's status"),
            Self::TaskStatus(task, _) => {
                let (namespace, name) = (task.holder().namespace, task.name_any());
                write!(f, "write the status of task {namespace}/{name}")
            }
        }
    }
}

/// When an object may next be written.
#[derive(Default)]
pub struct Pace {
    not_before: Option<Instant>,
    failures: u32,
}

impl Pace {
    pub fn is_due(&self, now: Instant) -> bool {
        self.not_before.is_none_or(|time| now >= time)
    }

    pub fn hold_until(&mut self, time: Instant) {
        self.not_before = Some(time);
    }

    pub fn hurry(&mut self) {
        self.not_before = None;
    }

    pub fn succeeded(&mut self) {
        self.failures = 0;
    }

    pub fn failed(&mut self, now: Instant) {
        let wait = FIRST_RETRY.saturating_mul(2u32.saturating_pow(self.failures));
        self.hold_until(now + wait.min(LONGEST_RETRY));
        self.failures = self.failures.saturating_add(1);
    }
}
