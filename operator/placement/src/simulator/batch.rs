//! What the operator knows of a batch that has not finished.

use super::status::{Report, Status};
use crate::ranges::{Batch, Member, Speed};
use crate::time::{Time, turn_end};

/// Takes in that one of the batch's ranges has ended.
pub fn count(batch: &mut Batch, report: &Report, now: Time) {
    let Some(range) = report.order.range else {
        return;
    };
    batch.done.insert(range);
    let gpus = vec![report.order.gpu];
    let former = batch.members.extract_if(.., |it| it.gpus == gpus).last();
    let mut member = former.unwrap_or_default();
    if let Some(latest) = Speed::measured(range.len(), report.run.as_secs_f64(), 1) {
        member.speed = Some(member.speed.map_or(latest, |it| it.followed_by(latest)));
    }
    if let Some(load) = report.load {
        let ready = now.saturating_sub(report.run);
        let joined = ready.saturating_sub(load + report.start.unwrap_or_default());
        member.turn_end = turn_end(joined, Some(ready));
    }
    batch.members.push(Member { gpus, ..member });
}

/// The batch of this job, with its members as the GPUs show them.
pub fn describe(batch: &Batch, job: usize, statuses: &[Status], now: Time) -> Batch {
    let members = statuses.iter().enumerate().filter_map(|(gpu, status)| {
        let own = status.tasks.iter().filter(|order| order.job == Some(job));
        let ranges: Vec<_> = own.filter_map(|it| Some((it.number, it.range?))).collect();
        let known = (batch.members.iter()).find(|it| status.has_worker && it.gpus == [gpu]);
        (known.is_some() || !ranges.is_empty()).then(|| Member {
            gpus: vec![gpu],
            speed: known.and_then(|it| it.speed),
            silent_seconds: now.saturating_sub(status.since).as_secs_f64()
                * f64::from(!ranges.is_empty()),
            is_generating: !ranges.is_empty() && !status.cold,
            has_just_succeeded: status.since == now,
            turn_end: known.map_or(Time::ZERO, |it| it.turn_end),
            ranges,
            ..Member::default()
        })
    });
    Batch {
        members: members.collect(),
        ..batch.clone()
    }
}
