//! Runs one task, and reports on it as it goes.

use std::time::{Duration, Instant};

use warmset_core::{Failure, FinishReason, Parameters, PromptResult, Reason, Report, Stage};
use warmset_engine::{Completion, Engine, Message, Prompt, Request, RequestError};
use warmset_wire::Device;

use super::failure::{self, Interruption};
use super::ledger::{Ledger, Task};
use super::residency::Residency;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// A task's own failure is only reported. An error here means that the worker cannot go on.
pub fn run(
    task: &Task,
    device: &Device,
    residency: &mut Residency,
    ledger: &Ledger,
) -> Result<(), Failure> {
    let mut attempt = Attempt {
        task,
        ledger,
        started: Instant::now(),
        report: Report::default(),
        results: Vec::new(),
    };
    attempt.report.requests.total = task.work.prompts.len() as u64;
    tracing::info!(task = %task.id, model = %task.work.model, "started");
    match attempt.execute(residency) {
        Ok(()) => attempt.finish(None),
        Err(Interruption::Cancelled) => tracing::info!(task = %task.id, "cancelled"),
        Err(Interruption::Failed(failure)) => attempt.finish(Some(failure)),
        Err(Interruption::OutOfMemory(message)) => {
            let (reason, mend) = match device {
                Device::Cpu => (
                    Reason::HostOutOfMemory,
                    "a higher worker.resources.limits.memory",
                ),
                Device::Gpu { .. } => (Reason::CudaOutOfMemory, "a larger GPU"),
            };
            let message = format!(
                "{message}, even with no other model and the smallest batch; it takes a smaller \
                 model or context length, or {mend}"
            );
            attempt.finish(Some(Failure::new(reason, message)));
        }
        Err(Interruption::Poisoned(failure)) => {
            ledger.set_residency(Vec::new(), 0);
            attempt.finish(Some(failure.clone()));
            return Err(failure);
        }
    }
    Ok(())
}

struct Attempt<'a> {
    task: &'a Task,
    ledger: &'a Ledger,
    started: Instant,
    report: Report,
    /// Kept out of the report until the end, so that progress stays small.
    results: Vec<PromptResult>,
}

impl Attempt<'_> {
    fn execute(&mut self, residency: &mut Residency) -> Result<(), Interruption> {
        // The hub may take minutes to answer, and silence would look like a worker that is not up.
        self.publish();
        residency.acquire(self.task, &mut self.report)?;
        self.report.stage = Stage::Generating;
        self.report.load_seconds = Some(self.started.elapsed().as_secs_f64());
        self.publish();
        // Whatever is left in the engine would turn up in the next task's results.
        (self.generate(residency)).inspect_err(|_| residency.engine().abort_all())
    }

    fn generate(&mut self, residency: &mut Residency) -> Result<(), Interruption> {
        let Task { work, cancel, .. } = self.task;
        let mut waiting = (0..).zip(&work.prompts).peekable();
        let mut published = Instant::now();
        while waiting.peek().is_some() || !residency.engine().is_idle() {
            cancel.check()?;
            let engine = residency.engine();
            if let Some((index, prompt)) = waiting.next_if(|_| engine.has_room()) {
                if let Err(error) = submit(engine, index, prompt, &work.parameters) {
                    self.report.requests.failed += 1;
                    self.results
                        .push(PromptResult::failed(index, failure::of_request(&error)));
                }
                continue;
            }
            for completion in residency.step(self.task, &mut self.report)? {
                self.record(completion);
            }
            if published.elapsed() >= PROGRESS_INTERVAL {
                self.publish();
                published = Instant::now();
            }
        }
        Ok(())
    }

    fn record(&mut self, completion: Completion) {
        self.report.requests.completed += 1;
        self.report.usage.prompt_tokens += completion.prompt_tokens as u64;
        self.report.usage.completion_tokens += completion.tokens.len() as u64;
        let finish_reason = match completion.finish_reason {
            warmset_engine::FinishReason::Stop => FinishReason::Stop,
            warmset_engine::FinishReason::Length => FinishReason::Length,
        };
        self.results.push(PromptResult::answered(
            completion.id,
            completion.text,
            finish_reason,
        ));
    }

    fn finish(mut self, failure: Option<Failure>) {
        if let Some(failure) = &failure {
            tracing::warn!(task = %self.task.id, "failed with {failure}");
        } else {
            let requests = self.report.requests;
            tracing::info!(task = %self.task.id, requests.completed, requests.failed, "finished");
            self.results.sort_unstable_by_key(|result| result.index);
            self.report.results = std::mem::take(&mut self.results);
        }
        self.report.stage = Stage::Finished;
        self.report.failure = failure;
        self.publish();
    }

    fn publish(&mut self) {
        self.report.usage.gpu_seconds = self.started.elapsed().as_secs_f64();
        self.ledger.report(&self.task.id, self.report.clone());
    }
}

fn submit(
    engine: &mut Engine,
    index: u64,
    prompt: &str,
    parameters: &Parameters,
) -> Result<(), RequestError> {
    let max_tokens = parameters
        .max_tokens
        .unwrap_or(Parameters::DEFAULT_MAX_TOKENS);
    match engine.submit(
        index,
        request(prompt, parameters, Some(max_tokens as usize)),
    ) {
        // Nobody asked for the default, so it gives way: the answer may fill what room there is.
        Err(RequestError::PromptTooLong { .. }) if parameters.max_tokens.is_none() => {
            engine.submit(index, request(prompt, parameters, None))
        }
        submitted => submitted,
    }
}

#[expect(
    clippy::cast_possible_truncation,
    reason = "sampling needs no more than single precision"
)]
fn request(prompt: &str, parameters: &Parameters, max_tokens: Option<usize>) -> Request {
    let message = |role: &str, content: &str| Message {
        role: role.into(),
        content: content.into(),
    };
    let system = parameters
        .system
        .iter()
        .map(|system| message("system", system));
    Request {
        max_tokens,
        temperature: parameters
            .temperature
            .unwrap_or(Parameters::DEFAULT_TEMPERATURE) as f32,
        top_p: parameters.top_p.unwrap_or(Parameters::DEFAULT_TOP_P) as f32,
        seed: parameters.seed.map(i64::cast_unsigned),
        stop: parameters.stop.clone(),
        ..Request::greedy(Prompt::Chat(
            system.chain([message("user", prompt)]).collect(),
        ))
    }
}
