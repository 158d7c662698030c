//! A task with inline prompts, or with none, which only loads its model.

use warmset_core::{FinishReason, Parameters, PromptResult, Report};
use warmset_engine::{Completion, Engine, Message, Prompt, Request, RequestError};

use super::attempt::Attempt;
use super::failure::{self, Interruption};
use super::residency::Residency;

pub fn run(attempt: &mut Attempt, residency: &mut Residency) -> Result<(), Interruption> {
    attempt.report.requests.total = attempt.task.work.prompts.len() as u64;
    attempt.load(residency)?;
    // Whatever is left in the engine would turn up in the next task's results.
    let mut results =
        generate(attempt, residency).inspect_err(|_| residency.engine().abort_all())?;
    // They are kept out of the report until the end, so that progress stays small.
    results.sort_unstable_by_key(|result| result.index);
    attempt.report.results = results;
    Ok(())
}

fn generate(
    attempt: &mut Attempt,
    residency: &mut Residency,
) -> Result<Vec<PromptResult>, Interruption> {
    let (mut results, mut next) = (Vec::new(), 0);
    loop {
        let (task, report) = (&attempt.task, &mut attempt.report);
        task.cancel.check()?;
        let engine = residency.engine();
        if let Some(prompt) = task.work.prompts.get(next).filter(|_| engine.has_room()) {
            let index = next as u64;
            if let Err(error) = submit(engine, index, prompt, &task.work.parameters) {
                report.requests.failed += 1;
                results.push(PromptResult::failed(index, failure::of_request(&error)));
            }
            next += 1;
        } else if engine.is_idle() {
            return Ok(results);
        } else {
            for completion in residency.step(task, report)? {
                results.push(record(report, completion));
            }
            attempt.publish_if_due();
        }
    }
}

fn record(report: &mut Report, completion: Completion) -> PromptResult {
    report.requests.completed += 1;
    report.usage.prompt_tokens += completion.prompt_tokens as u64;
    report.usage.completion_tokens += completion.tokens.len() as u64;
    let finish_reason = match completion.finish_reason {
        warmset_engine::FinishReason::Stop => FinishReason::Stop,
        warmset_engine::FinishReason::Length => FinishReason::Length,
    };
    PromptResult::answered(completion.id, completion.text, finish_reason)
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
