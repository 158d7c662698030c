use std::sync::Arc;

use serde_json::json;
use warmset_batch::Tally;
use warmset_core::{Reason, Workload};
use warmset_openai::Rejection;
use warmset_storage::CancelToken;
use warmset_wire::TaskId;

use super::*;
use crate::backend::{Answer, Outcome, Preprocessor};
use crate::requests::{AnswerStreams, PromptSink, PromptSource};
use crate::task::RequestOptions;

/// Holds three requests, and answers the newest in each step by repeating its prompt.
#[derive(Default)]
struct Echo {
    batch: Vec<(u64, String)>,
    fails: bool,
}

impl Backend for Echo {
    type Request = String;

    fn begin(&mut self, _: &RequestOptions) -> Preprocessor<String> {
        unreachable!("the loop is given runs that have begun")
    }

    fn has_capacity(&mut self) -> bool {
        self.batch.len() < 3
    }

    fn submit(&mut self, id: u64, prompt: String) -> Result<(), Rejection> {
        self.batch.push((id, prompt));
        Ok(())
    }

    fn step(&mut self, _: &CancelToken, _: &mut Report) -> Result<Vec<(u64, Outcome)>, TaskError> {
        if self.fails {
            return Err(TaskError::new(Reason::DeviceError, "it broke"));
        }
        let (id, prompt) = self.batch.pop().unwrap();
        let body = json!({"choices": [{"message": {"content": prompt}}]});
        let answer = Answer {
            tally: Tally::answer(1, 1),
            bytes: 0,
            files: Vec::new(),
            render: Box::new(move |recipient, _, _| recipient.relay(&body)),
        };
        Ok(vec![(id, Ok(answer))])
    }

    fn new_text(&mut self, _: impl FnMut(u64, &str)) {
        panic!("text was decoded with no reader");
    }

    fn abort(&mut self, is_unwanted: impl Fn(u64) -> bool) {
        self.batch.retain(|(id, _)| !is_unwanted(*id));
    }
}

type Loop = RequestLoop<Echo, Box<Report>>;

/// Each character of `prompts` is a prompt.
fn add(requests: &mut Loop, prompts: &str) -> CancelToken {
    let prompts: Vec<_> = prompts.chars().map(String::from).collect();
    let preprocessor = Preprocessor::new(false, |envelope| {
        let body = envelope.into_request()?.1?;
        Ok(body["messages"][0]["content"].as_str().unwrap().to_owned())
    });
    let source = PromptSource::new(&prompts, Workload::LlmInference, Arc::new(preprocessor));
    let stream = AnswerStreams::default().open(&TaskId(String::new()));
    let cancel = CancelToken::default();
    let run = Run::new(source, PromptSink::new(prompts.len(), stream), &cancel);
    requests.add(Box::default(), run);
    cancel
}

/// The answers and the error of each run that ends in the next turn.
fn turn(requests: &mut Loop) -> Vec<(String, Option<TaskError>)> {
    let close = |ended: Ended<Box<Report>>| {
        let (report, outcome) = ended.close();
        let texts = report.results.into_iter().map(|it| it.text.unwrap());
        (texts.collect(), outcome.err())
    };
    requests.turn().ended.into_iter().map(close).collect()
}

#[test]
fn a_run_ends_in_the_turn_of_its_last_step() {
    let mut requests = Loop::new(Echo::default());
    add(&mut requests, "a");
    assert!(matches!(&turn(&mut requests)[..], [(text, None)] if text == "a"));
}

#[test]
fn runs_share_the_batch_oldest_first_and_each_gets_its_own_answers_in_order() {
    let mut requests = Loop::new(Echo::default());
    add(&mut requests, "abcd");
    add(&mut requests, "xy");
    assert!(turn(&mut requests).is_empty());
    assert_eq!(requests.started().count(), 1);

    let ended = (0..5).flat_map(|_| turn(&mut requests));
    assert_eq!(ended.map(|it| it.0).collect::<Vec<_>>(), ["xy", "abcd"]);
}

#[test]
fn a_cancelled_run_keeps_its_answers_and_only_its_own_requests_are_aborted() {
    let mut requests = Loop::new(Echo::default());
    add(&mut requests, "a");
    let cancel = add(&mut requests, "xy");
    assert!(turn(&mut requests).is_empty());
    cancel.cancel();
    let ended = turn(&mut requests);
    assert!(matches!(&ended[..], [(text, Some(TaskError::Cancelled(_)))] if text == "y"));
    assert!(matches!(&turn(&mut requests)[..], [(text, None)] if text == "a"));
}

#[test]
fn a_failed_step_fails_the_oldest_run_and_drops_the_others_first() {
    let mut requests = Loop::new(Echo::default());
    add(&mut requests, "a");
    add(&mut requests, "x");
    requests.backend.fails = true;
    assert!(matches!(
        &turn(&mut requests)[..],
        [
            (_, Some(TaskError::Dropped)),
            (_, Some(TaskError::Failed(_)))
        ]
    ));
}
