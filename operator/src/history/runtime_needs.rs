//! The models that the built-in engine has refused and that a runtime may run.
//!
//! The next job for such a model goes straight to the default runtime. Otherwise it could replace
//! that runtime's warm worker, only to be refused again.

use std::collections::HashMap;

use jiff::Timestamp;
use warmset_core::{Footprint, ModelKey, ModelUri, Report, Work, Workload};

use crate::cache::variants::Listed;

#[derive(Default)]
pub struct RuntimeNeeds(HashMap<String, HashMap<Asked, Need>>);

/// The engine may run the same model with another adapter, or for another workload.
#[derive(PartialEq, Eq, Hash)]
struct Asked {
    model: ModelKey,
    adapter: Option<ModelKey>,
    workload: Workload,
}

pub struct Need {
    pub why: String,
    pub footprint: Option<Footprint>,
    reported_at: Timestamp,
}

impl RuntimeNeeds {
    /// A batch that is prepared without a failure needs a runtime only for its own requests.
    pub fn task_ended(&mut self, namespace: &str, work: &Work, report: &Report, now: Timestamp) {
        let asked = Asked {
            model: work.model_key(),
            adapter: work.adapter.as_ref().map(ModelUri::key),
            workload: work.workload,
        };
        if let (Some(why), Some(_)) = (&report.needs_runtime, &report.failure) {
            let need = Need {
                why: why.clone(),
                footprint: report.footprint,
                reported_at: now,
            };
            (self.0.entry(namespace.to_owned()).or_default()).insert(asked, need);
        } else if let (Some(needs), Some(_)) = (self.0.get_mut(namespace), &report.model) {
            // The model's files have changed to some that the engine runs.
            needs.remove(&asked);
        }
    }

    pub fn of(&self, namespace: &str, model: &Listed, workload: Workload) -> Option<&Need> {
        self.0.get(namespace)?.get(&Asked {
            model: model.key.clone(),
            adapter: model.adapter.as_ref().map(ModelUri::key),
            workload,
        })
    }

    pub fn forget_before(&mut self, oldest: Timestamp) {
        self.0.retain(|_, needs| {
            needs.retain(|_, need| need.reported_at > oldest);
            !needs.is_empty()
        });
    }
}
