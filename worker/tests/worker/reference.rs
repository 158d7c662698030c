//! The real model against transformers. `../fixtures/README.md` gives the rule.

use std::env;
use std::path::Path;

use serde_json::{Value, json};

use crate::sandbox::{Outcome, Sandbox, read_json_lines};

pub const MODEL: &str = "hf://HuggingFaceTB/SmolLM2-135M-Instruct";
const SURE_MARGIN: f64 = 0.25;
const LOGPROB_TOLERANCE: f64 = 0.1;

pub fn fixture(name: &str) -> Vec<Value> {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    read_json_lines(&fixtures.join(name))
}

pub fn sandbox_with_real_hub() -> Sandbox {
    // The cluster suite's relay keeps its downloads here too, so a model is fetched once.
    let downloads = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("xtask/hub-cache");
    let upstream = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    Sandbox::with_hub(|hub| hub.relay(&upstream, downloads).unwrap())
}

#[test]
fn answers_and_scores_agree_with_transformers_alone_and_batched() {
    let expected = fixture("smollm2-135m.expected.jsonl");
    let mut requests = fixture("smollm2-135m.requests.jsonl");
    for request in &mut requests {
        let is_chat = request["url"] == "/v1/chat/completions";
        request["body"]["logprobs"] = if is_chat { json!(true) } else { json!(0) };
    }
    let sandbox = sandbox_with_real_hub();
    let run = |requests| {
        sandbox
            .batch(MODEL)
            .flag("--threads", "2")
            .lines(requests)
            .succeeds()
    };

    let batched = run(&requests);
    assert_eq!(batched.lines.len(), expected.len());
    for (index, expected) in expected.iter().enumerate() {
        assert_agrees(&batched, index, expected);
        assert_agrees(&run(&requests[index..=index]), 0, expected);
    }

    // These are text completions that are tokenised, prompt and answer together, as they were drawn.
    let scored = [9, 10].map(|index| {
        let mut request = requests[index].clone();
        let body = &mut request["body"];
        let parts = [&body["prompt"], &expected[index]["text"]].map(|part| part.as_str().unwrap());
        body["prompt"] = json!(parts.concat());
        (body["echo"], body["max_tokens"]) = (json!(true), json!(0));
        request
    });
    let scored = run(&scored);
    for (line, expected) in expected[9..=10].iter().enumerate() {
        assert_scores_agree(&scored.choice(line)["logprobs"], expected);
    }
}

fn assert_scores_agree(logprobs: &Value, expected: &Value) {
    let prompt_tokens = usize::try_from(expected["prompt_tokens"].as_u64().unwrap()).unwrap();
    let ours = &logprobs["token_logprobs"].as_array().unwrap()[prompt_tokens..];
    let theirs = expected["logprobs"].as_array().unwrap();
    assert_eq!(ours.len(), theirs.len());
    for (ours, theirs) in ours.iter().zip(theirs) {
        let gap = ours.as_f64().unwrap() - theirs.as_f64().unwrap();
        assert!(gap.abs() <= LOGPROB_TOLERANCE, "{ours} for {theirs}");
    }
}

fn assert_agrees(outcome: &Outcome, index: usize, expected: &Value) {
    let (id, text) = (&expected["custom_id"], outcome.text(index));
    assert_eq!(&outcome.lines[index]["custom_id"], id);
    assert_eq!(
        outcome.body(index)["usage"]["prompt_tokens"],
        expected["prompt_tokens"],
        "{id}"
    );
    assert!(
        text.starts_with(expected["sure_prefix"].as_str().unwrap()),
        "{id}: {text:?}"
    );

    let logprobs = &outcome.choice(index)["logprobs"];
    let margins = expected["margins"].as_array().unwrap().iter();
    let sure_steps = margins
        .take_while(|margin| margin.as_f64().unwrap() >= SURE_MARGIN)
        .count();
    for step in 0..sure_steps {
        let ours = (logprobs["content"][step]["logprob"].as_f64())
            .or(logprobs["token_logprobs"][step].as_f64());
        let (ours, theirs) = (ours.unwrap(), expected["logprobs"][step].as_f64().unwrap());
        assert!(
            (ours - theirs).abs() <= LOGPROB_TOLERANCE,
            "{id}, token {step}: {ours} for {theirs}"
        );
    }
}
