//! Tells a job that its namespace's `maxPriority` has lowered its priority.

use std::sync::Arc;

use warmset_crds::InferenceJob;
use warmset_crds::condition::PRIORITY_CAPPED;

use super::draft::Draft;
use crate::executor::write::Write;
use crate::reconcile::view::View;

/// If the job's condition is missing or out of date, a write of its status for [`add_to`] to correct.
pub fn refresh(view: View, job: &Arc<InferenceJob>) -> Option<Write> {
    let status = job.status.as_ref()?;
    let shown = job.condition(PRIORITY_CAPPED).map(|shown| &shown.message);
    (shown != cap(view, job).as_ref()).then(|| Write::SetStatus {
        job: job.clone(),
        status: status.clone().into(),
        events: Vec::new(),
    })
}

/// Updates the condition in a status that is about to be written, so that it costs no extra write.
pub fn add_to(view: View, write: &mut Write) {
    let Write::SetStatus {
        job,
        status,
        events,
    } = write
    else {
        return;
    };
    let Some(message) = cap(view, job) else {
        return status.conditions.retain(|c| c.type_ != PRIORITY_CAPPED);
    };
    let mut draft = Draft::new(job, view.clock.now);
    draft.status = std::mem::take(status);
    draft.raise(PRIORITY_CAPPED, PRIORITY_CAPPED, &message);
    let (capped, warnings) = draft.into_parts();
    **status = capped;
    events.extend(warnings);
}

fn cap(view: View, job: &InferenceJob) -> Option<String> {
    let (asked, given) = (job.spec.priority.unwrap_or_default(), view.priority(job));
    (given < asked).then(|| {
        format!(
            "the job runs at {given}, not {asked}: that is its namespace's maxPriority, \
             which an admin sets in the chart's teams"
        )
    })
}
