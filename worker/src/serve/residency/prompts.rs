//! A task with inline prompts, on the built-in engine.

use std::time::Duration;

use warmset_core::{Failure, FinishReason, Parameters, PromptResult, Reason, Report};
use warmset_engine::{
    EmbeddingRequest, Engine, Finished, Format, Message, Prompt, Reply, Request, RequestError,
};
use warmset_openai::{format_of_job, sampling_of_job, too_slow};

use super::Residency;
use crate::serve::attempt::Attempt;
use crate::serve::failure::{self, Interruption};
use crate::serve::feed::Feed;
use crate::serve::host::Host;
use crate::serve::ledger::Task;

pub fn generate(
    attempt: &mut Attempt,
    residency: &mut Residency,
    feed: &Feed,
    results: &mut Vec<PromptResult>,
) -> Result<(), Interruption> {
    if let Some(dimensions) = residency.answerer().dimensions() {
        let prompts = attempt.task.work.prompts.len();
        PromptResult::check_room(prompts, dimensions).map_err(Interruption::Failed)?;
    }
    let format = attempt.task.work.parameters.response_format.as_ref();
    let format = format_of_job(format).map_err(|rejection| {
        Interruption::Failed(Failure::new(Reason::InvalidRequest, rejection.message()))
    })?;
    let mut feed = feed.open(&attempt.task.id);
    let mut next = 0;
    while results.len() < attempt.task.work.prompts.len() {
        let (task, report) = (&attempt.task, &mut attempt.report);
        task.cancel.check()?;
        let engine = residency.answerer();
        if next < task.work.prompts.len() && engine.has_room() {
            if let Err(error) = submit(engine, task, &format, next) {
                feed.finish(next as u64, "");
                results.push(record_failure(
                    report,
                    next as u64,
                    failure::of_request(&error),
                ));
            }
            next += 1;
        } else {
            for request in residency.step(task, report)? {
                let result = record(report, request, task.time_limit());
                feed.finish(result.index, result.text.as_deref().unwrap_or_default());
                results.push(result);
            }
            feed.preview(|feed| residency.answerer().preview(|id, text| feed.push(id, text)));
            attempt.publish_if_due();
        }
    }
    Ok(())
}

fn record(report: &mut Report, request: Finished, time_limit: Option<Duration>) -> PromptResult {
    if let Some(limit) = time_limit.filter(|_| request.is_timed_out()) {
        let failure = Failure::new(Reason::RequestTimedOut, too_slow(limit));
        return record_failure(report, request.id(), failure);
    }
    if let Some(error) = request.error() {
        return record_failure(report, request.id(), failure::of_request(&error));
    }
    report.requests.completed += 1;
    report.usage.prompt_tokens += request.prompt_tokens() as u64;
    report.usage.completion_tokens += request.completion_tokens() as u64;
    let completion = match request.into_reply() {
        Reply::Completion(completion) => completion,
        Reply::Embeddings(reply) => return PromptResult::embedded(reply.id, &reply.vectors[0]),
    };
    let finish_reason = match completion.finish_reason {
        warmset_engine::FinishReason::Stop => FinishReason::Stop,
        warmset_engine::FinishReason::Length => FinishReason::Length,
    };
    PromptResult::answered(completion.id, completion.text, finish_reason)
}

fn record_failure(report: &mut Report, index: u64, failure: Failure) -> PromptResult {
    report.requests.failed += 1;
    PromptResult::failed(index, failure)
}

fn submit(
    engine: &mut Engine,
    task: &Task,
    format: &Format,
    index: usize,
) -> Result<(), RequestError> {
    let prompt = &task.work.prompts[index];
    let intake = engine.intake().with_date(task.work.date());
    let prepared = if engine.is_embedder() {
        intake.prepare_embedding(EmbeddingRequest::of(vec![Prompt::Text(prompt.clone())]))?
    } else {
        let (job, model) = (sampling_of_job(&task.work.parameters), intake.sampling());
        let mut request = Request {
            format: format.clone(),
            temperature: job.or(model).temperature_or_greedy(),
            ..request(prompt, &task.work.parameters)
        };
        job.apply(model, &mut request)?;
        let max_tokens = model.shorten(Parameters::DEFAULT_MAX_TOKENS as usize);
        intake.prepare_with_default(request, max_tokens)?
    };
    engine.enqueue(index as u64, prepared, task.time_limit())
}

fn request(prompt: &str, parameters: &Parameters) -> Request {
    let system = (parameters.system.iter()).map(|system| Message::new("system", system));
    let messages = system.chain([Message::new("user", prompt)]);
    Request {
        max_tokens: parameters.max_tokens.map(|count| count as usize),
        seed: parameters.seed.map(i64::cast_unsigned),
        stop: parameters.stop.clone(),
        ..Request::greedy(Prompt::Chat(messages.collect()))
    }
}
