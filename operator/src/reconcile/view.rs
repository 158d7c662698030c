//! Everything that one cycle reads.

use warmset_core::Priority;
use warmset_crds::InferenceJob;

use super::clock::Clock;
use crate::cache::Cache;
use crate::cache::expectations::Expectations;
use crate::history::History;
use crate::pod::template::WorkerTemplate;
use crate::settings::Settings;

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub cache: &'a Cache,
    pub expectations: &'a Expectations,
    pub history: &'a History,
    pub settings: &'a Settings,
    pub template: &'a WorkerTemplate,
    pub clock: &'a Clock,
    /// Whether any node that has a GPU is ready.
    pub has_ready_node: bool,
}

impl View<'_> {
    pub fn priority(self, job: &InferenceJob) -> Priority {
        self.settings.priority(job)
    }
}
