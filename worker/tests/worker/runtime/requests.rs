//! Parsers, adapters, and the endpoints that only a runtime has.

use std::fs;

use serde_json::{Value, json};
use warmset_core::{Reason, Start, Workload};
use warmset_test_models::{SeededAdapter, Shape};

use super::Pod;
use crate::tasks::{assert_fails, success};

#[test]
fn responses_and_rankings_are_counted_and_published() {
    let mut pod = Pod::new(&json!({}));
    let rerank = (
        "/v1/rerank",
        json!({"query": "a", "documents": ["b", "cc"]}),
    );
    let responses = ("/v1/responses", json!({"input": "Hi"}));
    let (report, lines) = pod.batch_of(&[responses.clone(), rerank.clone()]);
    let usage = report.usage;
    assert_eq!((usage.prompt_tokens, usage.completion_tokens), (9, 7));
    let [response, ranking] = [0, 1].map(|line| &lines[line]["response"]["body"]);
    assert_eq!(response["output"][0]["content"][0]["text"], "Hi");
    assert_eq!(
        ranking["results"][1],
        json!({"index": 1, "relevance_score": 2})
    );

    fs::remove_file(pod.file("out.jsonl")).unwrap();
    pod.work.workload = Workload::Embedding;
    let (_, lines) = pod.batch_of(&[rerank, responses]);
    assert_eq!(lines[0]["response"]["status_code"], 200);
    assert_eq!(lines[1]["error"]["code"], "invalid_url");
}

#[test]
fn a_prompt_is_too_long_only_if_it_is_without_the_default_token_limit() {
    let mut pod = Pod::new(&json!({}));
    pod.work.parameters.max_tokens = None;
    let results = pod.ask(&["nearly too long", "too long"]).results;
    assert_eq!(results[0].text.as_deref(), Some("nearly too long"));
    assert_eq!(
        results[1].error.as_ref().unwrap().reason,
        Reason::PromptTooLong
    );
}

#[test]
fn a_change_of_parsers_starts_another_server() {
    let mut pod = Pod::new(&json!({
        "env": {"TOOLS": "$(toolParser)", "REASONING": "$(reasoningParser)"},
        "parsers": [{"modelTypes": ["llama"], "reasoning": "usual"}],
    }));
    pod.work.runtime.as_mut().unwrap().parsers.tools = Some("own".into());
    success(pod.ask(&["a"]));
    assert_eq!(success(pod.ask(&["a"])).start, Some(Start::Warm));
    pod.work.runtime.as_mut().unwrap().parsers.tools = Some("none".into());
    success(pod.ask(&["a"]));
    let parsers = |start: &Value| json!([start["env"]["TOOLS"], start["env"]["REASONING"]]);
    let started: Value = pod.starts().iter().map(parsers).collect();
    assert_eq!(started, json!([["own", "usual"], [null, "usual"]]));

    let tools = json!({"prompt": "a", "tools": [{"type": "function"}]});
    let (_, lines) =
        pod.batch_of(&[tools, json!({"prompt": "a"})].map(|it| ("/v1/chat/completions", it)));
    assert!(lines[0].to_string().contains("model.parsers"), "{lines:?}");
}

fn pod_with_adapters() -> Pod {
    Pod::new(&json!({"env": {"LORA": "$(adapterName) $(adapterRank) $(adapterPath)"}}))
}

#[test]
fn each_revision_of_an_adapter_has_its_own_server_and_fingerprint() {
    let mut pod = pod_with_adapters();
    let (folder, adapter) = (
        pod.sandbox.path("hub/test/lora"),
        SeededAdapter::new(Shape::TINY),
    );
    adapter.write(&folder).unwrap();
    pod.work.adapter = Some("hf://test/lora".parse().unwrap());
    let (report, lines) = pod.batch("/v1/completions", &["show the request"]);
    let (body, revision) = (
        &lines[0]["response"]["body"],
        report.model.unwrap().adapter_revision,
    );
    let fingerprint = body["system_fingerprint"].as_str().unwrap();
    assert_eq!(
        fingerprint.split_once("+adapter:").map(|it| it.1),
        revision.as_deref()
    );
    assert!(revision.is_some() && body.to_string().contains(r#"\"model\": \"adapter\""#));
    assert_eq!(success(pod.ask(&["a"])).start, Some(Start::Warm));

    pod.work.adapter = Some("pvc://data/lora".parse().unwrap());
    for seed in [1, 2] {
        let adapter = SeededAdapter::new(Shape::TINY).seed(seed);
        adapter.write(&pod.file("lora")).unwrap();
        assert_eq!(success(pod.ask(&["a"])).start, Some(Start::Cold));
    }
    pod.work.adapter = None;
    assert_eq!(
        success(pod.ask(&["a"])).model.unwrap().adapter_revision,
        None
    );
    let starts = pod.starts();
    let stored = format!("adapter 8 {}", pod.file("lora").display());
    let given: Value = starts[1..]
        .iter()
        .map(|it| it["env"]["LORA"].clone())
        .collect();
    assert_eq!(given, json!([stored, stored, null]));
}

#[test]
fn an_adapter_that_cannot_work_starts_no_server() {
    let mut pod = pod_with_adapters();
    let folder = pod.file("lora");
    SeededAdapter::new(Shape::TINY).write(&folder).unwrap();
    pod.work.adapter = Some("pvc://data/lora".parse().unwrap());
    fs::write(folder.join("chat_template.jinja"), "its own").unwrap();
    assert_fails(pod.ask(&["a"]), &Reason::InvalidAdapter, "chat template");

    fs::create_dir(pod.file("model")).unwrap();
    fs::write(pod.file("model/model.safetensors"), "weights").unwrap();
    let config = json!({"model_type": "later", "text_config": {"hidden_size": 7}});
    fs::write(pod.file("model/config.json"), config.to_string()).unwrap();
    pod.work.model = "pvc://data/model".parse().unwrap();
    assert_fails(pod.ask(&["a"]), &Reason::InvalidAdapter, "does not fit");

    fs::write(
        folder.join("adapter_config.json"),
        r#"{"peft_type": "IA3"}"#,
    )
    .unwrap();
    assert_fails(pod.ask(&["a"]), &Reason::InvalidAdapter, "IA3");
    assert!(!pod.sandbox.path("notes/starts.jsonl").exists());
}
