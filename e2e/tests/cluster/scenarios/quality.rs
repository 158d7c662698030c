//! A job that lists fallbacks, and what its namespace is charged.

use serde_json::{Value, json};
use warmset_test_models::{SeededLlama, Shape};

use super::common::SMOLLM2;
use crate::harness::{Component, Pvc, Tenant, assert_mentions, eventually, manifest, text};

const CONTEXT_LENGTH: usize = 1 << 18;

pub fn a_bad_fallback_is_refused_with_its_fix(tenant: &Tenant) {
    let good = json!({"quantization": "Q4_0", "quality": 0.5});
    let one = |fallback| json!({"fallbacks": [fallback]});
    for (mut model, fix) in [
        (json!({"quantization": "Q8 0"}), "such as Q8_0"),
        (json!({"minQuality": 0.5}), "list some in model.fallbacks"),
        (
            json!({"fallbacks": [good], "minQuality": 50}),
            "set minQuality between 0 and 1",
        ),
        (json!({"fallbacks": vec![&good; 9]}), "at most 8 fallbacks"),
        (one(json!({"quality": 0.5})), "give it another uri"),
        (
            one(json!({"uri": "org/small", "quality": 0.5})),
            "write the model as hf://org/name",
        ),
        (
            one(json!({"quantization": "Q4_0", "quality": 80})),
            "set quality above 0 and at most 1",
        ),
    ] {
        model["uri"] = json!(SMOLLM2);
        let mut job = manifest("bad", SMOLLM2, &["Hello"]);
        job["spec"]["model"] = model;
        assert_mentions(&tenant.kubectl.apply(&job).expect_err(fix), fix);
    }
}

pub fn a_job_that_cannot_fit_runs_its_fallback_and_its_usage_is_scraped(tenant: &Tenant) {
    // Its weights are small, and its KV cache takes 64 KiB a token.
    let (large, folder) = tenant.publish("large");
    let small = Shape {
        layers: 1,
        context: CONTEXT_LENGTH,
        ..Shape::TINY
    };
    let shape = Shape {
        layers: 16,
        hidden: 64,
        heads: 16,
        kv_heads: 16,
        ..small
    };
    SeededLlama::new(shape).write(&folder).unwrap();
    let (fallback, folder) = tenant.publish("small");
    SeededLlama::new(small).write(&folder).unwrap();

    let pvc = Pvc::shared(tenant, "data");
    let body = json!({"prompt": "Once", "max_tokens": 2, "ignore_eos": true});
    let line = |id| json!({"custom_id": id, "url": "/v1/completions", "body": body});
    pvc.write("in.jsonl", &format!("{}\n{}\n", line("a"), line("b")));
    let mut job = manifest("job", &large, &[]);
    job["spec"] = json!({
        "model": {
            "uri": large,
            "contextLength": CONTEXT_LENGTH,
            "fallbacks": [{"uri": fallback, "quantization": "Q8_0", "quality": 0.5}],
        },
        "input": {"uri": "pvc://data/in.jsonl"},
        "output": {"uri": "pvc://data/out.jsonl"},
        "placement": {"gpus": [tenant.first_gpu()]},
    });
    tenant.submit(&job);
    let status = tenant.succeeded("job").status;

    let why = format!("{large} fits no GPU that the job can have");
    let variant = json!({"uri": fallback, "quantization": "Q8_0", "quality": 0.5, "why": why});
    assert_eq!(status["model"]["variant"], variant);
    let namespace = &tenant.kubectl.namespace;
    let output = pvc.read("out.jsonl").unwrap();
    let lines = output.lines().map(|l| serde_json::from_str(l).unwrap());
    let models = lines.map(|line: Value| text(&line["response"]["body"]["model"]).to_owned());
    let name = format!("{namespace}/small:Q8_0");
    assert_eq!(models.collect::<Vec<_>>(), [&*name; 2]);
    let events = || tenant.kubectl.run(&["events"]);
    eventually("an Event says why", events, |events| events.contains(&why));

    assert_eq!(status["usage"]["completionTokens"], 4);
    let counted = |name| {
        let series = format!("warmset_usage_{name}_total{{namespace=\"{namespace}\"}}");
        Component::scrape_operators(&series)
    };
    for (name, field) in [
        ("prompt_tokens", "promptTokens"),
        ("completion_tokens", "completionTokens"),
    ] {
        assert_eq!(status["usage"][field].as_f64(), Some(counted(name)));
    }
    assert!(counted("gpu_seconds") > 0.0);
    let idle = || counted("idle_gpu_seconds");
    eventually("idle time is counted", idle, |&seconds| seconds > 0.0);
}
