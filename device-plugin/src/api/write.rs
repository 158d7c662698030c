//! The writes that a slot asks for, and their outcomes.

use std::fmt;
use std::sync::Arc;

use kube::ResourceExt;
use warmset_core::Report;
use warmset_crds::{Gpu, GpuStatus, InferenceTask};

/// A write that is conditional on the version of the object that it carries.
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
                let (namespace, name) = (task.worker().0, task.name_any());
                write!(f, "write the status of task {namespace}/{name}")
            }
        }
    }
}
