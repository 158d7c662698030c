//! One task that has been started, and its report.

use std::time::{Duration, Instant};

use warmset_core::{BatchReport, Failure, Reason, Report, Stage};
use warmset_wire::Device;

use super::failure::Interruption;
use super::host::Host;
use super::ledger::{Ledger, Task};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
const FLUSH_PATIENCE: Duration = Duration::from_millis(100);

pub struct Attempt<'a> {
    pub task: Task,
    pub report: Report,
    ledger: &'a Ledger,
    /// `None` while an earlier task is charged for the device.
    started: Option<Instant>,
    /// When it left the device to the next task, if that was before its end.
    left: Option<Instant>,
    published: Instant,
}

impl<'a> Attempt<'a> {
    pub fn new(task: Task, ledger: &'a Ledger) -> Self {
        tracing::info!(task = %task.id, model = %task.work.model, "started");
        Self {
            report: Report {
                batch: task.work.batch.as_ref().map(|_| BatchReport::default()),
                ..Report::default()
            },
            task,
            ledger,
            started: None,
            left: None,
            published: Instant::now(),
        }
    }

    /// From the first call on, the device's time is this task's.
    pub fn start_clock(&mut self) {
        self.started.get_or_insert_with(Instant::now);
    }

    pub fn stop_clock(&mut self) {
        self.left = Some(Instant::now());
    }

    pub fn batch_report(&mut self) -> &mut BatchReport {
        self.report.batch.get_or_insert_default()
    }

    pub fn load(&mut self, host: &mut impl Host) -> Result<(), Interruption> {
        // The hub may take minutes to answer, and silence would look like a worker that is not up.
        self.publish();
        host.acquire(&self.task, &mut self.report)?;
        self.report.stage = Stage::Generating;
        self.report.load_seconds = Some(self.seconds());
        self.publish();
        // If a request crashes the worker at once, this report shows that it was not the model.
        self.ledger.flush(&self.task.id, FLUSH_PATIENCE);
        Ok(())
    }

    pub fn publish(&mut self) {
        self.published = Instant::now();
        self.report.usage.gpu_seconds = self.seconds();
        self.ledger.report(&self.task.id, self.report.clone());
    }

    /// A report is a sign of life, so call it only when the work has advanced.
    pub fn publish_if_due(&mut self) {
        if self.published.elapsed() >= PROGRESS_INTERVAL {
            self.publish();
        }
    }

    /// A task's own failure is only reported. An error here means that the worker cannot go on.
    pub fn conclude(
        self,
        outcome: Result<(), Interruption>,
        device: &Device,
    ) -> Result<(), Failure> {
        match outcome {
            Ok(()) => self.finish(None),
            Err(Interruption::Cancelled) => self.conclude_cancelled(),
            Err(Interruption::Failed(failure)) => self.finish(Some(failure)),
            Err(Interruption::OutOfMemory(message)) => {
                let (reason, fix) = match device {
                    Device::Cpu => (
                        Reason::HostOutOfMemory,
                        "a higher worker.resources.limits.memory",
                    ),
                    Device::Gpu { .. } => (Reason::CudaOutOfMemory, "a larger GPU"),
                };
                let message = format!(
                    "{message}, even with no other model and the smallest batch; it takes a smaller \
                 model or context length, or {fix}"
                );
                self.finish(Some(Failure::new(reason, message)));
            }
            Err(Interruption::Poisoned(failure)) => {
                self.ledger.set_residency(Vec::new(), 0);
                self.finish(Some(failure.clone()));
                return Err(failure);
            }
        }
        Ok(())
    }

    /// Only a task that was told to stop still has someone to report to.
    pub fn conclude_cancelled(self) {
        if let Some(failure) = self.ledger.stop_of(&self.task.id) {
            self.finish(Some(failure));
        } else {
            tracing::info!(task = %self.task.id, "cancelled");
        }
    }

    fn finish(mut self, failure: Option<Failure>) {
        if let Some(failure) = &failure {
            tracing::warn!(task = %self.task.id, "failed with {failure}");
        } else {
            let requests = self.report.requests;
            tracing::info!(task = %self.task.id, requests.completed, requests.failed, "finished");
        }
        self.report.stage = Stage::Finished;
        self.report.failure = failure;
        self.publish();
    }

    fn seconds(&self) -> f64 {
        let end = self.left.unwrap_or_else(Instant::now);
        (self.started).map_or(0.0, |started| (end - started).as_secs_f64())
    }
}
