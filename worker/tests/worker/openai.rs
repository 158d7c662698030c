//! The fields that change how answers are drawn, and the replies as the `openai` package reads them.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use warmset_core::Reason;

use crate::plugin::{start_on_cpu, work};
use crate::sandbox::{Sandbox, TINY, chat, completion, json_lines};

/// For each line, the type that its body parses as, and the fields that the type does not have.
pub fn openai_types(sandbox: &Sandbox, lines: &[Value]) -> String {
    let replies = sandbox.path("replies.jsonl");
    fs::write(&replies, json_lines(lines)).unwrap();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/openai_types.py");
    let mut python = Command::new(warmset_test_tools::program("python3"));
    let parsed = python.arg(script).arg(replies).output().unwrap();

    let complaint = String::from_utf8_lossy(&parsed.stderr);
    assert!(parsed.status.success(), "{complaint}");
    String::from_utf8(parsed.stdout).unwrap()
}

fn obeying(schema: &Value) -> Value {
    json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}})
}

#[test]
fn every_body_parses_with_the_openai_packages_types() {
    let varied = json!({"n": 3, "temperature": 2, "seed": 1, "stop": "e", "ignore_eos": false});
    let requests = [
        chat("a", &json!({})),
        chat("b", &varied),
        chat("c", &json!({"logprobs": true, "top_logprobs": 20})),
        completion("d", &json!({})),
        completion("e", &varied),
        completion("f", &json!({"logprobs": 5})),
        chat("g", &json!({"max_tokens": 512})),
        chat("h", &json!({"temprature": 1})),
    ];
    let sandbox = Sandbox::new();
    let outcome = sandbox.batch(TINY).lines(&requests).succeeds();
    let types = [
        ("ChatCompletion\n", 3),
        ("Completion\n", 3),
        ("ErrorObject\n", 2),
    ];
    let types = types.map(|(name, count)| name.repeat(count)).concat();
    assert_eq!(openai_types(&sandbox, &outcome.lines), types);
}

#[test]
fn n_gives_numbered_choices_and_counts_the_prompt_once() {
    let sampled = |n: u32| json!({"n": n, "temperature": 2, "seed": 7});
    let requests = [chat("one", &sampled(1)), chat("three", &sampled(3))];
    let outcome = Sandbox::new().batch(TINY).lines(&requests).succeeds();

    let (one, three) = (outcome.body(0), outcome.body(1));
    let choices = three["choices"].as_array().unwrap();
    let indices: Vec<_> = choices.iter().map(|choice| &choice["index"]).collect();
    assert_eq!(indices, [0, 1, 2]);
    assert_eq!(&choices[0], outcome.choice(0));
    assert_ne!(choices[1]["message"], choices[2]["message"]);
    assert_eq!(
        three["usage"]["prompt_tokens"],
        one["usage"]["prompt_tokens"]
    );
    assert_eq!(three["usage"]["completion_tokens"], 3 * 8);
}

#[test]
fn cuts_and_biases_reach_the_engine() {
    let requests = [
        json!({}),
        json!({"temperature": 2, "top_k": 1}),
        json!({"temperature": 2, "min_p": 1}),
        json!({"logit_bias": {"65": 100}}),
    ];
    let numbered = requests.iter().enumerate();
    let requests: Vec<_> = numbered
        .map(|(index, body)| completion(&index.to_string(), body))
        .collect();
    let outcome = Sandbox::new().batch(TINY).lines(&requests).succeeds();

    assert_eq!([outcome.text(1), outcome.text(2)], [outcome.text(0); 2]);
    assert_eq!(outcome.text(3), "AAAAAAAA");
}

#[test]
fn a_format_is_enforced_or_its_line_is_refused() {
    let formatted = |id, format: Value| {
        let body = json!({"response_format": format, "logit_bias": {"125": 100}});
        chat(id, &body)
    };
    let requests = [
        formatted("a", obeying(&json!({"uniqueItems": true}))),
        formatted("b", json!({"type": "json_object"})),
        formatted("c", obeying(&json!({"const": "é"}))),
    ];
    let outcome = Sandbox::new().batch(TINY).lines(&requests).succeeds();

    let refusal = &outcome.body(0)["error"];
    assert_eq!(refusal["code"], "invalid_json_schema");
    assert!(refusal["message"].as_str().unwrap().contains("uniqueItems"));
    assert_eq!([outcome.text(1), outcome.text(2)], ["{}", "\"é\""]);
    assert_eq!(outcome.choice(2)["finish_reason"], "stop");
}

#[test]
fn a_jobs_format_holds_for_its_inline_prompts() {
    let sandbox = Sandbox::new();
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    let mut result = |name, schema| {
        let mut task = work(TINY, &["Is it?"]);
        task.parameters.response_format = serde_json::from_value(obeying(&schema)).unwrap();
        plugin.run(name, task).results.remove(0)
    };
    let valid = result("valid", json!({"const": "yes"}));
    assert_eq!(valid.text.as_deref(), Some("\"yes\""));
    let refusal = result("invalid", json!({"not": {}})).error.unwrap();
    assert_eq!(refusal.reason, Reason::InvalidRequest);
}

#[test]
fn an_echo_puts_the_prompt_and_its_scores_before_each_answer() {
    let echo = |id, prompt: Value, max_tokens: u32, logprobs: Option<u32>| {
        let body = json!({
            "prompt": prompt, "echo": true, "max_tokens": max_tokens, "logprobs": logprobs,
            "n": 2, "logit_bias": {"33": 100},
        });
        completion(id, &body)
    };
    let too_many = json!({"prompt": "a".repeat(400), "echo": true, "logprobs": 20, "n": 128});
    let requests = [
        echo("scored", json!("aé<|end|>b"), 0, Some(0)),
        // As lm-evaluation-harness asks.
        echo("continued", json!([[97, 195, 169, 257, 98]]), 1, Some(1)),
        echo("unscored", json!("a"), 0, None),
        echo("one token", json!("a"), 0, Some(0)),
        completion("silent", &json!({"max_tokens": 0})),
        completion("too many", &too_many),
    ];
    let outcome = Sandbox::new().batch(TINY).lines(&requests).succeeds();
    let texts = [0, 1, 2].map(|line| outcome.text(line));
    assert_eq!(texts, ["aé<|end|>b", "aé<|end|>b!", "a"]);
    assert_eq!(outcome.body(0)["usage"]["completion_tokens"], 0);

    let logprobs = |line: usize, name: &str| {
        let list = outcome.choice(line)["logprobs"][name].as_array();
        list.unwrap().clone()
    };
    assert_eq!(
        logprobs(0, "tokens"),
        ["a", r"bytes:\xc3", r"bytes:\xa9", "<|end|>", "b"]
    );
    assert_eq!(logprobs(0, "text_offset"), [0, 1, 1, 2, 9]);
    let scores = logprobs(0, "token_logprobs");
    assert!(scores[0].is_null() && scores[1..].iter().all(Value::is_f64));
    assert_eq!(logprobs(1, "token_logprobs")[..5], scores);
    let tops = logprobs(1, "top_logprobs");
    assert!(tops[0].is_null() && tops[5]["!"] == logprobs(1, "token_logprobs")[5]);
    let second = &outcome.body(1)["choices"][1];
    assert_eq!(second["logprobs"], outcome.choice(1)["logprobs"]);
    assert_eq!(logprobs(3, "token_logprobs"), [Value::Null]);

    let params = [4, 5].map(|line| &outcome.body(line)["error"]["param"]);
    assert_eq!(params, ["max_tokens", "echo"]);
}
