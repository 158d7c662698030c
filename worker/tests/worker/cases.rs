//! Requests that are easy to get wrong, each with its right result from the real model.

use std::fs;

use serde_json::Value;
use warmset_core::{Parameters, Work};

use crate::plugin::{start_on_cpu, work};
use crate::reference::{MODEL, sandbox_with_real_hub};

const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/cases.jsonl");

#[test]
fn every_case_has_its_right_result() {
    let input = fs::read_to_string(CASES).unwrap();
    let sandbox = sandbox_with_real_hub();
    let batch = sandbox.batch(MODEL).flag("--threads", "2");
    let lines = batch.bytes(&input).succeeds().lines;
    assert_eq!(lines.len(), input.lines().count());

    // A plain greedy chat, which several other cases must equal.
    let hello = text(&lines[0]);
    assert!(hello.starts_with("Hello"), "{hello}");
    let prompt_tokens = |line: &Value| body(line)["usage"]["prompt_tokens"].as_u64().unwrap();
    for line in &lines {
        match line["custom_id"].as_str().unwrap() {
            "url-without-v1" | "template-kwargs" | "7" => assert_eq!(text(line), hello),
            "message-name" => assert_eq!(prompt_tokens(line), prompt_tokens(&lines[0])),
            "lone-surrogate" => assert!(prompt_tokens(line) > prompt_tokens(&lines[0])),
            "stop-special-token" => {
                assert_eq!(text(line), "");
                assert_eq!(choice(line)["finish_reason"], "stop");
            }
            "split-character-logprobs" => assert_split_characters(line),
            "repeated-keys" => {
                assert!(json(line).is_object());
                let count = |key| text(line).matches(key).count();
                let [en, fr, all] = ["\"en\"", "\"fr\"", ":"].map(count);
                assert!(en <= 1 && fr <= 1 && en + fr == all, "{line}");
            }
            "pattern-dead-end" => {
                assert!(json(line)["n"].is_boolean(), "{line}");
                assert_eq!(json(line).as_object().unwrap().len(), 1, "{line}");
            }
            "decimal-schema" => {
                // The schema allows more properties, and the token limit may cut those short.
                let compact: String = text(line).split_whitespace().collect();
                assert!(compact.starts_with(r#"{"t":4.5"#), "{line}");
            }
            "int64-bounds" => assert!(json(line).is_i64(), "{line}"),
            "schema-wrapped-twice" => {
                assert_refused(line, "response_format.json_schema.schema.schema", "schema");
            }
            "tiny-multiple" => assert_refused(line, "response_format", "multipleOf"),
            "stop-with-json" => assert_refused(line, "stop", "JSON"),
            "foreign-token-ids" => assert_refused(line, "logit_bias", "OpenAI model"),
            "forced-tool" => assert_refused(line, "tools", "tool calling"),
            "responses" => {
                let message = line["error"]["message"].as_str().unwrap();
                assert!(message.contains("Responses API"), "{line}");
            }
            other => panic!("{other} has no right result"),
        }
    }
}

#[test]
fn the_demos_job_gets_a_sensible_answer_with_no_parameters() {
    let sandbox = sandbox_with_real_hub();
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    let report = plugin.succeed(Work {
        parameters: Parameters::default(),
        ..work(MODEL, &["What is the capital of France?"; 8])
    });
    let answers: Vec<_> = report.results.iter().map(|it| it.text.as_deref()).collect();
    assert_eq!(answers, [Some("The capital of France is Paris."); 8]);
}

#[track_caller]
fn body(line: &Value) -> &Value {
    assert_eq!(line["response"]["status_code"], 200, "{line}");
    &line["response"]["body"]
}

fn choice(line: &Value) -> &Value {
    &body(line)["choices"][0]
}

fn text(line: &Value) -> &str {
    let choice = choice(line);
    let content = choice["message"]["content"].as_str();
    content.or(choice["text"].as_str()).unwrap()
}

fn json(line: &Value) -> Value {
    assert_eq!(choice(line)["finish_reason"], "stop", "{line}");
    serde_json::from_str(text(line)).unwrap()
}

fn assert_refused(line: &Value, param: &str, cause: &str) {
    assert_eq!(line["response"]["status_code"], 400, "{line}");
    let error = &line["response"]["body"]["error"];
    assert_eq!(error["param"], param, "{line}");
    assert!(error["message"].as_str().unwrap().contains(cause), "{line}");
}

/// The model writes the emoji in three tokens.
fn assert_split_characters(line: &Value) {
    assert_eq!(text(line), "😀😀");
    let logprobs = &choice(line)["logprobs"];
    let list = |name| logprobs[name].as_array().unwrap().clone();
    assert_eq!(
        list("tokens"),
        [r"bytes:\xf0\x9f", r"bytes:\x98", r"bytes:\x80"].repeat(2)
    );
    assert_eq!(list("text_offset"), [0, 0, 0, 1, 1, 1]);
    for alternatives in list("top_logprobs") {
        assert_eq!(alternatives.as_object().unwrap().len(), 5, "{line}");
    }
}
