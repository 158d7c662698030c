//! Which resident model a new revision is written over.
//!
//! A revision is superseded from when another of its lineage is first asked for until it is asked
//! for again itself. So a line of checkpoints takes the memory of one, and two revisions that are
//! both in use come to lie side by side.

use std::cell::OnceCell;

use foldhash::HashSet;
use warmset_core::{ModelKey, Tier};

use crate::learner::{Known, Learner};
use crate::snapshot::{Gpu, Resident, Snapshot, Tenant};

pub struct Updates<'a> {
    snapshot: &'a Snapshot<'a>,
    learner: &'a Learner,
    /// The models that jobs wait for, by namespace. Most plans never ask.
    awaited: OnceCell<HashSet<(&'a str, &'a ModelKey)>>,
}

impl<'a> Updates<'a> {
    pub fn new(snapshot: &'a Snapshot<'a>, learner: &'a Learner) -> Self {
        Self {
            snapshot,
            learner,
            awaited: OnceCell::new(),
        }
    }

    /// What a model of this lineage, which the GPU lacks, should overwrite there.
    pub fn overwritten(
        &self,
        gpu: &'a Gpu<'a>,
        tenant: Tenant<'a>,
        lineage: &ModelKey,
    ) -> Option<&'a Resident<'a>> {
        let namespace = tenant.namespace;
        let is_unwanted = |model: &'a ModelKey| {
            (self.learner.known(namespace, model)).is_none_or(Known::is_out_of_date)
                && gpu.tasks.iter().all(|task| task.model != *model)
                && !self.awaited().contains(&(namespace, model))
        };
        gpu.resident.iter().find(|resident| {
            resident.lineage == lineage
                && resident.tier == Tier::Gpu
                && gpu.serves(tenant)
                && is_unwanted(&resident.model)
        })
    }

    fn awaited(&self) -> &HashSet<(&'a str, &'a ModelKey)> {
        let jobs = self.snapshot.jobs.iter();
        (self.awaited).get_or_init(|| jobs.map(|job| (job.namespace, job.model)).collect())
    }
}
