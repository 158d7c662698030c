//! A task with inline prompts, on a runtime's server.

use std::sync::Arc;

use serde_json::Value;
use warmset_core::{Failure, FinishReason, PromptResult, Reason, Workload};
use warmset_openai::too_slow;

use super::Outside;
use crate::runtime::{Answer, Draft, Ended, Refusal};
use crate::serve::attempt::Attempt;
use crate::serve::failure::Interruption;
use crate::serve::feed::Feed;
use crate::serve::host::Host;
use crate::serve::ledger::Task;

pub fn generate(
    attempt: &mut Attempt,
    host: &mut Outside,
    feed: &Feed,
    results: &mut Vec<PromptResult>,
) -> Result<(), Interruption> {
    let (feed, count) = (
        Arc::new(feed.open(&attempt.task.id)),
        attempt.task.work.prompts.len(),
    );
    // A reply to an earlier task's request must not pass for one to this task's.
    let first_id = crate::batch::reserve_ids(count as u64);
    let mut next = 0;
    while results.len() < count {
        let (task, report) = (&attempt.task, &mut attempt.report);
        task.cancel.check()?;
        while next < count && host.answerer().has_room() {
            let (work, feed, index) = (&task.work, Arc::clone(&feed), next as u64);
            let on_text = Arc::new(move |text: &str| feed.push(index, text));
            let service = host.answerer();
            let sampling = service.launch.sampling;
            let draft = Draft::of_prompt(
                work.workload,
                &work.prompts[next],
                &work.parameters,
                sampling,
                on_text,
            );
            let call =
                (draft.for_runtime(&service.launch.runtime, sampling)).map_err(|rejection| {
                    Interruption::Failed(Failure::new(Reason::InvalidRequest, rejection.message()))
                })?;
            service.enqueue(first_id + index, call, task.time_limit());
            next += 1;
        }
        for Ended { id, outcome } in host.step(task, report)? {
            let index = id - first_id;
            let answer = outcome.map_err(|refusal| explain(task, refusal));
            let [read, written] = answer.as_ref().map_or([0, 0], Answer::tokens);
            let result = (answer.and_then(|answer| result(task.work.workload, index, answer)))
                .unwrap_or_else(|failure| PromptResult::failed(index, failure));
            PromptResult::check_room(count, result.embedding.len())
                .map_err(Interruption::Failed)?;
            match result.error {
                None => report.requests.completed += 1,
                Some(_) => report.requests.failed += 1,
            }
            let usage = &mut report.usage;
            usage.prompt_tokens = usage.prompt_tokens.saturating_add(read);
            usage.completion_tokens = usage.completion_tokens.saturating_add(written);
            feed.finish(index, result.text.as_deref().unwrap_or_default());
            results.push(result);
        }
        attempt.publish_if_due();
    }
    Ok(())
}

fn result(workload: Workload, index: u64, answer: Answer) -> Result<PromptResult, Failure> {
    let mut body = Value::Object(answer.body);
    let lacks = |what| {
        Failure::new(
            Reason::RuntimeMalfunction,
            format!("the server's answer has no {what}"),
        )
    };
    if workload == Workload::Embedding {
        let vector = serde_json::from_value::<Vec<f32>>(body["data"][0]["embedding"].take());
        return Ok(PromptResult::embedded(
            index,
            &vector.map_err(|_| lacks("vector"))?,
        ));
    }
    let choice = &body["choices"][0];
    let finish_reason = match choice["finish_reason"].as_str() {
        Some("length") => FinishReason::Length,
        _ => FinishReason::Stop,
    };
    let message = (choice["message"].as_object()).ok_or_else(|| lacks("message"))?;
    let text = message
        .get("content")
        .and_then(Value::as_str)
        .unwrap_or_default();
    Ok(PromptResult::answered(
        index,
        text.to_owned(),
        finish_reason,
    ))
}

/// A prompt's error may reach an Event, so the server's own words are left out.
fn explain(task: &Task, refusal: Refusal) -> Failure {
    match refusal {
        Refusal::TimedOut => Failure::new(
            Reason::RequestTimedOut,
            too_slow(task.time_limit().unwrap_or_default()),
        ),
        Refusal::Failed(what) => Failure::new(
            Reason::InvalidRequest,
            format!("for this prompt the server {what}"),
        ),
        Refusal::Said { status, code, .. } => {
            let is_word = |code: &String| {
                code.len() <= 64 && code.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
            };
            let code = code
                .filter(is_word)
                .map(|code| format!(", {code}"))
                .unwrap_or_default();
            let message = format!(
                "the server refused the prompt ({status}{code}); it may be too long. Put it in a \
                 file to have the server's own words in the output"
            );
            Failure::new(Reason::InvalidRequest, message)
        }
    }
}
