//! Runs a range, and with it those that are queued behind it for the same model.
//!
//! A range's last answers would leave the engine's batch nearly empty. So the next range is read
//! ahead, and its requests take each place that falls free.

use std::thread;
use std::time::Duration;

use warmset_batch::BatchError;
use warmset_core::{Batch, Failure, Pinned, Range, Report, Stage, Start, Step, Tier, Work};
use warmset_openai::ModelName;

use super::attempt::Attempt;
use super::failure::Interruption;
use super::host::Host;
use super::ledger::Ledger;
use super::runner::Runner;
use crate::batch::{Answerer, Progress, Run, Terms};
use crate::models::fingerprint;

/// How long a range that is stopped may take to save its last answers.
pub const LAST_COMMIT_PATIENCE: Duration = Duration::from_secs(4);

struct Active<A: Answerer> {
    attempt: Attempt<'static>,
    run: Run<A>,
    /// Until then it is only read ahead, and is still queued as far as anyone can see.
    has_begun: bool,
}

impl<H: Host> Runner<H> {
    /// An error means that the worker cannot go on.
    pub(super) fn run_ranges(&mut self, mut first: Attempt<'static>) -> Result<(), Failure> {
        first.report.requests.total = range_of(&first.task.work).2.len();
        if let Err(interruption) = first.load(&mut self.host) {
            return first.conclude(Err(interruption), &self.device);
        }
        let _unsaved = self.ledger.hold_exit();
        let (work, loaded) = (first.task.work.clone(), first.report.clone());
        let mut ranges = Vec::new();
        self.open(first, &mut ranges)?;
        while !ranges.is_empty() {
            while let Some(task) = self.ledger.next_task_if(|next| can_follow(next, &work)) {
                let mut next = Attempt::new(task, self.ledger);
                next.report = warm(&loaded, next.report);
                self.open(next, &mut ranges)?;
            }
            ranges[0].attempt.start_clock();
            self.feed(&mut ranges)?;
            self.step(&mut ranges)?;
        }
        Ok(())
    }

    fn open(
        &mut self,
        mut attempt: Attempt<'static>,
        ranges: &mut Vec<Active<H::Answerer>>,
    ) -> Result<(), Failure> {
        let work = &attempt.task.work;
        let (batch, pinned, range) = range_of(work);
        attempt.report.requests.total = range.len();
        let job = match self.job(&attempt.task, batch) {
            Ok(job) => job,
            Err(error) => return attempt.conclude(Err(error.into()), &self.device),
        };
        if self.host.answerer().has_embedding_defaults()
            && let Err(error) = job.check_embedding_defaults(pinned)
        {
            return attempt.conclude(Err(error.into()), &self.device);
        }
        self.host.keep_for_job(&attempt.task);
        let alpha = work.blend.as_ref().map(|blend| blend.alpha);
        let model = ModelName {
            name: work.variant().name(),
            revision: fingerprint(&pinned.revisions(), alpha),
        };
        let terms = Terms {
            workload: work.workload,
            model,
            parameters: work.parameters.clone(),
            date: work.date(),
            time_limit: attempt.task.time_limit(),
            rejection: work.rejection.clone(),
        };
        let run = Run::start(&job, pinned, range, terms, self.host.answerer());
        self.stuck.watch(&attempt.task, &run.in_use());
        ranges.push(Active {
            run,
            attempt,
            has_begun: false,
        });
        Ok(())
    }

    /// Fills the engine from the oldest range that has requests left, and ends those that are over.
    fn feed(&mut self, ranges: &mut Vec<Active<H::Answerer>>) -> Result<(), Failure> {
        let (mut index, mut is_next) = (0, true);
        while let Some(range) = ranges.get_mut(index) {
            let engine = self.host.answerer();
            let outcome = match range.advance(engine, is_next) {
                _ if range.attempt.task.cancel.is_cancelled() => Err(Interruption::Cancelled),
                Ok(true) => Ok(()),
                Ok(false) => {
                    is_next &= range.run.is_fed();
                    index += 1;
                    continue;
                }
                Err(error) => Err(error.into()),
            };
            let range = ranges.remove(index);
            match outcome {
                Err(Interruption::Cancelled)
                    if self.ledger.stop_of(&range.attempt.task.id).is_some() =>
                {
                    range.make_way(engine, self.ledger);
                }
                outcome => range.stop(engine).conclude(outcome, &self.device)?,
            }
        }
        Ok(())
    }

    fn step(&mut self, ranges: &mut Vec<Active<H::Answerer>>) -> Result<(), Failure> {
        let concurrency: usize = ranges.iter().map(|range| range.run.in_engine()).sum();
        let Some(oldest) = ranges.first_mut().map(|range| &mut range.attempt) else {
            return Ok(());
        };
        if self.host.answerer().is_idle() {
            Run::<H::Answerer>::wait();
            return Ok(());
        }
        oldest.task.cancel.pulse();
        match self.host.step(&oldest.task, &mut oldest.report) {
            Ok(mut finished) => {
                for range in ranges.iter_mut().filter(|range| range.has_begun) {
                    range.run.collect(&mut finished);
                    let peak = &mut range.attempt.batch_report().concurrency;
                    *peak = (*peak).max(concurrency as u64);
                    range.attempt.publish_if_due();
                }
                Ok(())
            }
            // The engine has dropped every request. That is one failure, so the others start again.
            Err(interruption) => {
                let engine = self.host.answerer();
                let oldest = ranges.remove(0).stop(engine);
                for range in ranges.drain(..) {
                    self.ledger.put_back(range.stop(engine).task);
                }
                oldest.conclude(Err(interruption), &self.device)
            }
        }
    }
}

impl<A: Answerer + 'static> Active<A> {
    /// Returns whether the whole range is committed.
    fn advance(&mut self, engine: &mut A, is_next: bool) -> Result<bool, BatchError> {
        if is_next {
            if !std::mem::replace(&mut self.has_begun, true) {
                self.attempt.publish();
            }
            self.run.feed(engine)?;
        }
        if note(&mut self.attempt, self.run.progress()) {
            self.attempt.publish();
        }
        self.run.is_committed()
    }

    fn stop(self, engine: &mut A) -> Attempt<'static> {
        engine.abort(|id| self.run.owns(id));
        self.save()
    }

    /// Leaves the device at once, and reports when its last answers are saved.
    fn make_way(mut self, engine: &mut A, ledger: &'static Ledger) {
        engine.abort(|id| self.run.owns(id));
        self.attempt.stop_clock();
        let unsaved = ledger.hold_exit();
        thread::spawn(move || {
            self.save().conclude_cancelled();
            drop(unsaved);
        });
    }

    fn save(mut self) -> Attempt<'static> {
        note(&mut self.attempt, self.run.stop(LAST_COMMIT_PATIENCE));
        self.attempt
    }
}

/// Puts what is committed in the report, and returns whether that is news.
fn note(attempt: &mut Attempt, progress: Progress) -> bool {
    let before = attempt.report.requests;
    progress.tally.write_to(&mut attempt.report);
    attempt.batch_report().skipped = progress.skipped;
    attempt.report.requests != before
}

/// `report`, for a task that finds its model as `loaded` left it.
fn warm(loaded: &Report, report: Report) -> Report {
    Report {
        stage: Stage::Generating,
        model: loaded.model.clone(),
        footprint: loaded.footprint,
        loaded_from: Some(Tier::Gpu),
        start: Some(Start::Warm),
        load_seconds: Some(0.0),
        ..report
    }
}

fn can_follow(next: &Work, running: &Work) -> bool {
    let [server, running_server] =
        [next, running].map(|work| work.runtime.as_ref().map(|it| (&it.spec, it.components)));
    as_range(next).is_some()
        && server == running_server
        && next.pinned_revisions() == running.pinned_revisions()
        && (next.variant(), next.sizing) == (running.variant(), running.sizing)
        && (next.workload, &next.adapter) == (running.workload, &running.adapter)
}

fn as_range(work: &Work) -> Option<(&Batch, &Pinned, Range)> {
    let batch = work.batch.as_deref()?;
    match &batch.step {
        Step::Run { pinned, range } => Some((batch, pinned, *range)),
        Step::Prepare {} | Step::Finalize { .. } => None,
    }
}

fn range_of(work: &Work) -> (&Batch, &Pinned, Range) {
    as_range(work).expect("the task is a range")
}
