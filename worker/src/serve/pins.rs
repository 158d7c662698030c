//! The revisions that jobs have begun with.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use warmset_core::{ModelUri, Work};
use warmset_hub::{Commit, ModelError};

use super::failure::Interruption;
use crate::models::Commits;

/// How long a branch or tag is taken to point where it last did. Jobs in quick succession skip the
/// hub's round trip and spare its rate limit, and a job that starts this long after a push sees it.
pub const REVISION_LIFETIME: Duration = Duration::from_secs(10);

/// A job may end on another worker, so one that has sent no task for this long is taken to be over.
const JOB_SILENCE: Duration = Duration::from_mins(10);

/// What a task must run, because its job began with it.
pub struct Pin {
    pub weights: Commits,
    pub adapter: Option<Commit>,
}

impl Pin {
    pub fn of(work: &Work) -> Result<Option<Self>, Interruption> {
        let Some(revisions) = work.pinned_revisions() else {
            return Ok(None);
        };
        let changed = || Interruption::from_model(&work.model, ModelError::Changed);
        let parse = |revision: Option<String>, uri: Option<&ModelUri>| {
            let commit = |_| (revision.as_deref().and_then(Commit::parse)).ok_or_else(changed);
            uri.map(commit).transpose()
        };
        Ok(Some(Self {
            weights: Commits {
                model: Commit::parse(&revisions.model).ok_or_else(changed)?,
                blend: parse(revisions.blend, work.blend.as_ref().map(|blend| &blend.uri))?,
            },
            adapter: parse(revisions.adapter, work.adapter.as_ref())?,
        }))
    }
}

/// The weights of the jobs with files that this worker has had a part in, and that have not ended.
/// A newer revision leaves these in memory, since a folder that was overwritten has them no more.
#[derive(Default)]
pub struct OpenJobs(HashMap<String, (Commits, Instant)>);

impl OpenJobs {
    pub fn note(&mut self, work: &Work, weights: &Commits) {
        self.0.retain(|_, (_, seen)| seen.elapsed() < JOB_SILENCE);
        if let Some(batch) = &work.batch {
            (self.0).insert(batch.job_uid.clone(), (weights.clone(), Instant::now()));
        }
    }

    pub fn end(&mut self, job_uid: &str) {
        self.0.remove(job_uid);
    }

    pub fn need(&self, weights: &Commits) -> bool {
        (self.0.values()).any(|(pinned, seen)| pinned == weights && seen.elapsed() < JOB_SILENCE)
    }
}
