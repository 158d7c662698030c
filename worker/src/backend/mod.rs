//! The two back ends: [`builtin`] runs the engine in this process, and [`external`] runs a server such
//! as vLLM as a child process.
//!
//! Each has a loader, which keeps models in memory between tasks. Loading a task's model returns a
//! [`Backend`], which is all that the request loop knows of either.

mod architecture;
pub mod builtin;
pub mod external;
mod interface;
mod job_files;
mod resolver;

use warmset_core::{LoadedModel, Report};

pub use self::interface::{Answer, Backend, Outcome, Preprocessor};
pub use self::job_files::JobFiles;
pub use self::resolver::{Resolver, Versions, fingerprint};
use crate::task::{Task, TaskError};

/// A worker uses one back end for its whole life.
pub enum Loader {
    Builtin(Box<builtin::Loader>),
    External(Box<external::Loader>),
}

impl Loader {
    /// Pins the task's model and puts its footprint in `report`, without fetching any weights.
    /// A model that is too large for this GPU passes, because another GPU may run it.
    pub fn measure(&mut self, task: &Task, report: &mut Report) -> Result<LoadedModel, TaskError> {
        match self {
            Self::Builtin(loader) => loader.measure(task, report),
            Self::External(loader) => loader.measure(task, report),
        }
    }

    /// Frees any outdated revision of a model that only this batch job still needed.
    pub fn end_job(&mut self, job_uid: &str) {
        if let Self::Builtin(loader) = self {
            loader.end_job(job_uid);
        }
    }

    /// Updates the residency while no task runs, because a server may grow or die on its own.
    pub fn refresh(&mut self) {
        if let Self::External(loader) = self {
            loader.refresh();
        }
    }
}
