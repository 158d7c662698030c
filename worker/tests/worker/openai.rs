//! The fields that change how answers are drawn, and the replies as the `openai` package reads them.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::scene::{Scene, TINY, chat, completion, json_lines};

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
    let scene = Scene::new();
    let outcome = scene.batch(TINY).lines(&requests).succeeds();
    let replies = scene.path("replies.jsonl");
    fs::write(&replies, json_lines(&outcome.lines)).unwrap();

    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/openai_types.py");
    let mut python = Command::new(warmset_test_tools::program("python3"));
    let parsed = python.arg(script).arg(replies).output().unwrap();

    let complaint = String::from_utf8_lossy(&parsed.stderr);
    assert!(parsed.status.success(), "{complaint}");
    let types = [
        ("ChatCompletion\n", 3),
        ("Completion\n", 3),
        ("ErrorObject\n", 2),
    ];
    let types = types.map(|(name, count)| name.repeat(count)).concat();
    assert_eq!(String::from_utf8_lossy(&parsed.stdout), types);
}

#[test]
fn n_gives_numbered_choices_and_counts_the_prompt_once() {
    let sampled = |n: u32| json!({"n": n, "temperature": 2, "seed": 7});
    let requests = [chat("one", &sampled(1)), chat("three", &sampled(3))];
    let outcome = Scene::new().batch(TINY).lines(&requests).succeeds();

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
    let outcome = Scene::new().batch(TINY).lines(&requests).succeeds();

    assert_eq!([outcome.text(1), outcome.text(2)], [outcome.text(0); 2]);
    assert_eq!(outcome.text(3), "AAAAAAAA");
}
