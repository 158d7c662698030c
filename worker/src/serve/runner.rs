//! Takes each kind of task to the code that runs it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use warmset_batch::{BatchError, Ending, Job};
use warmset_core::{Batch, Failure, Pinned, Step};
use warmset_storage::Storage;
use warmset_wire::Device;

use super::attempt::Attempt;
use super::failure::Interruption;
use super::feed::Feed;
use super::host::Host;
use super::ledger::{Ledger, Task};
use super::stuck::StuckWork;
use crate::batch::Answerer;

const REST_INTERVAL: Duration = Duration::from_secs(1);

pub struct Runner<H> {
    pub device: Device,
    pub host: H,
    pub ledger: &'static Ledger,
    pub stuck: StuckWork,
    pub feed: Feed,
    pub storage: Storage,
    /// For temporary files. A worker's pod can write nowhere else on its node.
    pub cache_dir: PathBuf,
}

impl<H: Host> Runner<H> {
    /// Returns only if the worker cannot go on.
    pub fn run_tasks(&mut self) -> Failure {
        loop {
            match self
                .ledger
                .next_task(REST_INTERVAL)
                .map(|task| self.run(task))
            {
                Some(Err(failure)) => return failure,
                Some(Ok(())) => {}
                None => self.host.rest(),
            }
        }
    }

    /// An error means that the worker cannot go on.
    fn run(&mut self, task: Task) -> Result<(), Failure> {
        let batch = task.work.batch.clone();
        let mut attempt = Attempt::new(task, self.ledger);
        attempt.start_clock();
        let outcome = match batch.as_deref().map(|batch| (batch, &batch.step)) {
            None => self.answer_prompts(&mut attempt),
            Some((batch, Step::Prepare {})) => self.prepare(&mut attempt, batch),
            Some((_, Step::Run { .. })) => return self.run_ranges(attempt),
            Some((
                batch,
                Step::Finalize {
                    pinned,
                    max_failed_percent,
                    stopped,
                },
            )) => {
                self.host.end_job(&batch.job_uid);
                let stopped = stopped.as_ref();
                (self.finalize(&mut attempt, batch, pinned, *max_failed_percent, stopped))
                    .map_err(Interruption::from)
            }
        };
        attempt.conclude(outcome, &self.device)
    }

    /// A task with no prompts only loads its model.
    fn answer_prompts(&mut self, attempt: &mut Attempt) -> Result<(), Interruption> {
        attempt.report.requests.total = attempt.task.work.prompts.len() as u64;
        attempt.load(&mut self.host)?;
        let answering: Arc<dyn Send + Sync> = Arc::new(());
        self.stuck.watch(&attempt.task, &answering);
        // They are kept out of the report until the end, so that progress stays small.
        let mut results = Vec::new();
        // Whatever is left in the engine would turn up in the next task's results.
        let outcome = (self.host.generate(attempt, &self.feed, &mut results))
            .inspect_err(|_| self.host.answerer().abort(|_| true));
        if matches!(outcome, Ok(()) | Err(Interruption::Cancelled)) {
            results.sort_unstable_by_key(|result| result.index);
            attempt.report.results = results;
        }
        outcome
    }

    pub(super) fn job(&self, task: &Task, batch: &Batch) -> Result<Job, BatchError> {
        let locate = |uri| self.storage.locate(uri, &task.cancel);
        Ok(Job {
            id: batch.job_uid.as_str().into(),
            input: locate(&batch.input)?,
            output: locate(&batch.output)?,
            working_folder: locate(&batch.working_folder())?,
            scratch: self.cache_dir.clone(),
            quantization: task.work.quantization.clone(),
            cancel: task.cancel.clone(),
        })
    }

    /// What is quick to refuse comes first, and nothing is stored until all of that has passed.
    fn prepare(&mut self, attempt: &mut Attempt, batch: &Batch) -> Result<(), Interruption> {
        attempt.publish();
        let job = self.job(&attempt.task, batch)?;
        job.check_input()?;
        let sources =
            crate::batch::sources::of_work(&attempt.task.work, &self.storage, &job.cancel);
        job.check_output(batch.if_exists, &sources)?;
        let model = self.host.measure(&attempt.task, &mut attempt.report)?;
        let revisions = attempt.report.model.insert(model).revisions();
        let pinned = job.prepare(revisions)?;
        attempt.batch_report().pinned = Some(pinned);
        Ok(())
    }

    fn finalize(
        &self,
        attempt: &mut Attempt,
        batch: &Batch,
        pinned: &Pinned,
        max_failed_percent: u32,
        stopped: Option<&Failure>,
    ) -> Result<(), BatchError> {
        attempt.report.requests.total = pinned.requests;
        attempt.publish();
        let job = self.job(&attempt.task, batch)?;
        let ending = Ending {
            if_exists: batch.if_exists,
            partial_output: &self.storage.locate(&batch.partial_output(), &job.cancel)?,
            max_failed_percent,
            stopped: stopped.map(|failure| &failure.reason),
        };
        let published = job.finalize(pinned, &ending).inspect_err(|error| {
            if let BatchError::Gap { missing, .. } = error {
                attempt.batch_report().missing.clone_from(missing);
            }
        })?;
        published.tally.write_to(&mut attempt.report);
        let report = attempt.batch_report();
        (report.partial, report.first_error) = (published.is_partial, published.first_error);
        Ok(())
    }
}
