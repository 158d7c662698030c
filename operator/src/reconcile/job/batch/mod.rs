//! A job with an input file: one task prepares it, many answer its ranges, and one publishes.
//!
//! ```text
//! create ─▶ run ─▶ end ─▶ count in status.batch ─▶ delete
//! ```
//!
//! A task that is not counted yet is its own record, so the status stays small however many GPUs the
//! job has. What is done is `status.batch.done` with what those tasks have committed, and whatever is
//! neither done nor in a live task's range is handed out again. So a task may vanish, or appear late,
//! at no cost but time.
//!
//! The write that counts a task lists its number until the task is gone, so none counts twice.

mod count;
mod show;

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};
use warmset_core::{Failure, Range, Reason, Spans, Step};
use warmset_crds::{BatchRecord, InferenceTask, Phase};

pub use self::count::end_unpublished;
use super::demand::{Demand, Next, Ranges};
use super::draft::Draft;
use super::halt::{self, Halt};
use super::{quality, status};
use crate::cache::derived::CachedJob;
use crate::cache::store::Cached;
use crate::reconcile::reservations::Reservations;
use crate::reconcile::view::View;
use crate::reconcile::worker::progress::{self, Progress};
use crate::reconcile::write_queue::WriteQueue;

/// Progress, and ranges that went well, are written no oftener than this.
const PROGRESS_INTERVAL: SignedDuration = SignedDuration::from_secs(2);
/// How a task ends when others have done its work.
const SUPERSEDED: &str = "Superseded";

pub struct Batch<'a> {
    view: View<'a>,
    cached: &'a CachedJob,
    record: &'a BatchRecord,
    live: Vec<(&'a Cached<InferenceTask>, Progress)>,
    /// Those that are not counted yet.
    ended: Vec<(&'a InferenceTask, End)>,
    /// The numbers of those that are, and still exist.
    counted: Vec<u32>,
    /// Those being created.
    reserved: Vec<&'a InferenceTask>,
    refusal: Option<&'a str>,
    /// The highest number that a task of the job is known to have had.
    last_task: u32,
    /// With what uncounted tasks have committed.
    done: Spans,
}

enum End {
    Succeeded,
    Failed(Failure),
    /// In these words.
    Preempted(String),
    /// It is no longer wanted, for this reason.
    Withdrawn(String),
}

impl<'a> Batch<'a> {
    /// Sorts out the job's tasks, which come in order of number. Those that are counted already go to `spent`.
    pub fn gather(
        view: View<'a>,
        cached: &'a CachedJob,
        tasks: impl Iterator<Item = &'a Cached<InferenceTask>>,
        creations: &[(&'a InferenceTask, Option<&'a str>)],
        reservations: &mut Reservations<'a>,
        spent: &mut Vec<&'a Cached<InferenceTask>>,
    ) -> Self {
        let record = cached.object.batch_record();
        let mut batch = Self {
            view,
            cached,
            record,
            live: Vec::new(),
            ended: Vec::new(),
            counted: Vec::new(),
            reserved: Vec::new(),
            refusal: None,
            last_task: record.last_task,
            done: record.done.iter().copied().collect(),
        };
        let is_outdated = |task| quality::is_outdated(cached, task);
        for cached in tasks {
            let task = &*cached.object;
            batch.last_task = batch.last_task.max(task.spec.attempt);
            if record.counted.contains(&task.spec.attempt) {
                batch.counted.push(task.spec.attempt);
                spent.push(cached);
            } else if is_outdated(task) {
                spent.push(cached);
            } else if task.metadata.deletion_timestamp.is_none() {
                let progress = progress::judge(view, cached, reservations);
                if !matches!(progress, Progress::Ended(_)) {
                    reservations.add(task, cached.first_seen);
                }
                batch.done.insert(committed(task));
                batch.live.push((cached, progress));
            }
        }
        for &(task, refusal) in creations {
            batch.refusal = batch.refusal.or(refusal);
            if refusal.is_none() {
                reservations.add(task, view.clock.now);
                batch.last_task = batch.last_task.max(task.spec.attempt);
                batch.reserved.push(task);
            }
        }
        batch
    }

    /// Brings the status up to date, once every GPU's line is known. Returns what the job wants next.
    pub fn advance(
        mut self,
        reservations: &Reservations,
        writes: &mut WriteQueue,
    ) -> Option<Demand<'a>> {
        let (job, clock) = (&self.cached.object, self.view.clock);
        // A job that is failing already only has to publish, and nothing holds that up.
        let halt = Halt::of(self.view, job).filter(|_| self.record.stopped.is_none());
        self.find_ended(reservations, halt.as_ref());
        let is_publishing = (self.live.iter()).any(|(task, _)| is_finalize(&task.object));
        let is_suspended = matches!(halt, Some(Halt::Suspend)) && !is_publishing;
        let stop = match halt {
            Some(Halt::Stop(failure)) => Some(failure),
            _ => None,
        };
        let draft = || {
            let mut draft = Draft::new(job, clock.now);
            if !is_suspended {
                halt::show_suspension(&mut draft, false);
            }
            count::ended_tasks(&mut draft, &self, stop.as_ref());
            if !draft.status.phase.is_finished() {
                halt::show_suspension(&mut draft, is_suspended);
                show::live_tasks(&mut draft, &self);
            }
            draft.finish()
        };

        let is_news = |(task, end): &(&InferenceTask, End)| {
            task.range().is_none() || matches!(end, End::Failed(_))
        };
        let changes_course = self.ended.iter().any(is_news)
            || (stop.is_some() && !self.is_answered())
            || is_suspended != (job.phase() == Phase::Suspended);
        let has_run_dry = self.live.is_empty() && !self.ended.is_empty();
        if (changes_course || has_run_dry)
            && let Some(write) = draft()
        {
            writes.push(write);
            // Only more ranges can go ahead of it. They must, or the job would lose its turn.
            if changes_course || self.is_answered() || self.record.stopped.is_some() {
                return self.awaiting_status(reservations);
            }
        } else if !self.live.is_empty() {
            let interval = if self.ended.iter().any(|e| !matches!(e.1, End::Succeeded))
                || self.ended.len() >= BatchRecord::MAX_COUNTED
                || show::has_news(&self)
            {
                status::QUIET_START
            } else {
                PROGRESS_INTERVAL
            };
            if clock.has_reached(self.cached.last_changed + interval) {
                writes.chore(draft);
            }
        } else if let Some(refusal) = self.refusal.filter(|_| !is_suspended) {
            writes.chore(|| status::task_refused(job, refusal, clock.now));
        }
        (!is_suspended && self.refusal.is_none())
            .then(|| self.demand())
            .flatten()
    }

    fn demand(self) -> Option<Demand<'a>> {
        let (record, job) = (self.record, &self.cached.object);
        let is_alone = self.live.is_empty() && self.reserved.is_empty();
        let next = match &record.pinned {
            None => is_alone.then_some(Next::Step(Step::Prepare {}))?,
            Some(pinned) if record.stopped.is_some() || self.is_answered() => {
                // Until a range that was cut short is counted, its task exists and it runs on.
                let is_counted = record.stopped.is_none() || self.ended.is_empty();
                (is_alone && is_counted).then_some(())?;
                Next::Step(Step::Finalize {
                    pinned: pinned.clone(),
                    max_failed_percent: job.max_failed_percent(),
                    stopped: record.stopped.clone(),
                })
            }
            Some(pinned) => {
                let succeeded = (self.ended.iter())
                    .filter(|(task, end)| matches!(end, End::Succeeded) && task.range().is_some());
                Next::Ranges(Box::new(Ranges {
                    pinned,
                    live: self.live_ranges().collect(),
                    succeeded: succeeded.map(|&(task, _)| task).collect(),
                    done: self.done,
                }))
            }
        };
        Some(Demand {
            job: self.cached,
            last_task: self.last_task,
            is_untouched: is_alone
                && self.ended.is_empty()
                && record.done.is_empty()
                && record.stopped.is_none(),
            next,
        })
    }

    /// As [`Ranges::live`].
    fn live_ranges(&self) -> impl Iterator<Item = (&'a InferenceTask, Timestamp, bool)> {
        let live = self.live.iter().map(|&(task, ref progress)| {
            let is_running = matches!(progress, Progress::Working | Progress::Assigned(_));
            (&*task.object, task.first_seen, is_running)
        });
        let reserved = (self.reserved.iter()).map(|&task| (task, self.view.clock.now, false));
        live.chain(reserved)
            .filter(|(task, ..)| task.range().is_some())
    }

    fn awaiting_status(&self, reservations: &Reservations) -> Option<Demand<'a>> {
        let &(task, _) = self.ended.iter().find(|(task, end)| {
            matches!(end, End::Succeeded)
                && !is_finalize(task)
                && (self.view.cache.gpus_of(task)).all(|gpu| reservations.on(gpu).is_empty())
        })?;
        Some(Demand {
            job: self.cached,
            last_task: self.last_task,
            is_untouched: false,
            next: Next::AwaitingStatus(task),
        })
    }

    fn find_ended(&mut self, reservations: &Reservations, halt: Option<&Halt>) {
        let listed = self.cached.object.attempts().iter();
        let ended = listed.filter(|attempt| attempt.ended_at.is_some());
        let mut used: HashSet<_> = ended.clone().map(|attempt| &attempt.worker).collect();
        // A hung worker's other ranges end seconds after its first, which may be counted by then.
        let hung = Reason::WorkerHung.as_str();
        let mut failed: HashMap<_, _> = (ended.filter(|it| it.reason.as_deref() == Some(hung)))
            .map(|attempt| (&attempt.worker, hung.to_owned()))
            .collect();
        for (cached, progress) in std::mem::take(&mut self.live) {
            let task = &*cached.object;
            // Tasks come in order of number, so this is whether its worker had an earlier one.
            let is_behind = !used.insert(&task.spec.worker);
            let was_queued = || is_behind;
            let end = match progress::in_line(self.view, reservations, was_queued, cached, progress)
            {
                _ if task.range().is_some_and(|range| range == committed(task)) => End::Succeeded,
                Progress::Ended(Ok(())) => outcome_of_success(task),
                Progress::Ended(Err(_)) if self.is_superseded(task) => {
                    End::Withdrawn(SUPERSEDED.to_owned())
                }
                // A worker's ranges fail together, and that is one failure.
                Progress::Ended(Err(failure)) => match failed.entry(&task.spec.worker) {
                    Entry::Occupied(first) => End::Withdrawn(String::clone(first.get())),
                    Entry::Vacant(none) => {
                        let failure = failure.bounded();
                        none.insert(failure.reason.to_string());
                        match failure.reason {
                            Reason::Preempted => End::Preempted(failure.message),
                            _ => End::Failed(failure),
                        }
                    }
                },
                progress => {
                    let Some(reason) = self.reason_to_withdraw(task, halt) else {
                        self.live.push((cached, progress));
                        continue;
                    };
                    End::Withdrawn(reason.to_owned())
                }
            };
            self.ended.push((task, end));
        }
        // A worker's ranges are preempted together, and that is counted when the last of them ends.
        for (task, end) in &mut self.ended {
            let mut live = self.live.iter().map(|(live, _)| &live.object);
            if matches!(end, End::Preempted(_)) && live.any(|l| l.spec.worker == task.spec.worker) {
                *end = End::Withdrawn(Reason::Preempted.to_string());
            }
        }
        // In this order, ranges that adjoin each other are counted in one go.
        (self.ended).sort_by_key(|(task, end)| (matches!(end, End::Succeeded), task.range()));
    }

    fn reason_to_withdraw<'h>(
        &'h self,
        task: &InferenceTask,
        halt: Option<&'h Halt>,
    ) -> Option<&'h str> {
        if is_finalize(task) {
            return None;
        }
        let stopped = self.record.stopped.as_ref().map(|why| why.reason.as_str());
        (self.is_superseded(task).then_some(SUPERSEDED))
            .or(stopped)
            .or(halt.map(Halt::reason))
    }

    fn is_superseded(&self, task: &InferenceTask) -> bool {
        match task.step() {
            Some(Step::Prepare {}) => self.record.pinned.is_some(),
            Some(Step::Run { range, .. }) => self.done.covers(*range),
            Some(Step::Finalize { .. }) => false,
            None => true,
        }
    }

    /// Whether every request has its line.
    fn is_answered(&self) -> bool {
        (self.record.pinned.as_ref()).is_some_and(|pinned| self.done.requests() >= pinned.requests)
    }
}

/// The part of a task's range that its report says is committed.
fn committed(task: &InferenceTask) -> Range {
    let range = task.range().unwrap_or(Range { first: 0, end: 0 });
    let done = (task.status.as_ref()).map_or(0, |report| report.requests.done());
    let end = range.first + done.min(range.len());
    Range { end, ..range }
}

/// A worker is not taken at its word unless its report bears it out.
fn outcome_of_success(task: &InferenceTask) -> End {
    let report = (task.status.as_ref()).and_then(|report| report.batch.as_ref());
    match (task.step(), report) {
        (Some(Step::Prepare {}), Some(report)) if report.pinned.is_some() => End::Succeeded,
        (Some(Step::Finalize { .. }), Some(_)) => End::Succeeded,
        _ => End::Failed(Failure::new(
            Reason::WorkerLost,
            format!("worker pod {} ended its task half done", task.spec.worker),
        )),
    }
}

fn is_finalize(task: &InferenceTask) -> bool {
    matches!(task.step(), Some(Step::Finalize { .. }))
}
