//! Real vLLM with published models, under the chart's runtime. Only the runtime's image differs.
//!
//! Only `cargo xtask vllm` runs these.

use std::collections::BTreeSet;
use std::env;

use serde_json::{Value, json};
use warmset_test_models::{SeededAdapter, Shape};

use super::batches::files::{PVC, Store, assert_kept, is_answer, job_at};
use super::common::SMOLLM2;
use crate::harness::{
    Job, Node, Pvc, Tenant, assert_mentions, eventually, manifest, run_program, text,
};

pub const SETTINGS: &str =
    "defaultRuntime=vllm,runtimes.vllm.enabled=true,runtimes.vllm.image=localhost/vllm:conda";
const PYTHON_VARIABLE: &str = "WARMSET_TEST_VLLM_PYTHON";
const SMOLVLM: &str = "hf://HuggingFaceTB/SmolVLM-256M-Instruct";
/// It has tools in its chat template, and its 16 heads can be split in two.
const GRANITE: &str = "hf://ibm-granite/granite-3.1-1b-a400m-instruct";
const RERANKER: &str = "hf://cross-encoder/ms-marco-MiniLM-L6-v2";
const CHAT: &str = "/v1/chat/completions";
const QUESTIONS: [&str; 3] = [
    "What is the capital of France?",
    "What is the capital of Japan?",
    "Count from one to five.",
];

pub fn is_asked_for() -> bool {
    env::var_os(PYTHON_VARIABLE).is_some()
}

pub fn smollm2_runs_cold_then_warm_like_the_built_in_engine_and_outlives_a_kill(tenant: &Tenant) {
    let batches = Batches::new(tenant);
    let (builtin, vllm) = (json!({"runtime": "builtin"}), json!({"runtime": "vllm"}));
    let requests = [
        (CHAT, question(QUESTIONS[0])),
        (
            CHAT,
            with(
                question("Hello"),
                &json!({"n": 2, "logprobs": true, "top_logprobs": 2}),
            ),
        ),
        (
            "/v1/completions",
            json!({"prompt": "One, two,", "max_tokens": 4, "temperature": 0}),
        ),
    ];
    let (_, expected) = batches.run("built-in", SMOLLM2, &builtin, &requests);

    let (cold, lines) = batches.run("cold", SMOLLM2, &vllm, &requests);
    assert!(starts(&cold).contains("Cold"), "{:#}", cold.status);
    assert_eq!(cold.status["runtime"]["name"], "vllm");
    for (line, expected) in lines.iter().zip(&expected) {
        assert_eq!(shape(line), shape(expected));
    }
    assert_mentions(content(&lines[0]), "Paris");
    assert_eq!(body(&lines[0])["choices"], body(&expected[0])["choices"]);
    let first_server = server().expect("the server outlives its job");

    let forced = json!({"tools": [weather_tool()], "max_tokens": 80,
        "tool_choice": {"type": "function", "function": {"name": "get_weather"}}});
    let requests = [
        (
            "/v1/responses",
            json!({"input": QUESTIONS[0], "max_output_tokens": 16, "temperature": 0}),
        ),
        (
            CHAT,
            with(question("What is the weather in Paris?"), &forced),
        ),
    ];
    let (warm, lines) = batches.run("warm", SMOLLM2, &vllm, &requests);
    assert_eq!(starts(&warm), ["Warm"].into());
    assert_eq!(server().as_ref(), Some(&first_server));
    assert_mentions(
        text(&body(&lines[0])["output"][0]["content"][0]["text"]),
        "Paris",
    );
    assert!(weather_call(&lines[1])["city"].is_string());

    let job = batches.store.job("killed", SMOLLM2, 160, 24);
    submit(tenant, job, &vllm);
    let committed = || batches.store.committed("killed");
    let committed = eventually("a chunk is written", committed, |lines| !lines.is_empty());
    Node::control_plane().run(&["kill", "-KILL", &first_server]);
    let done = tenant.succeeded("killed");
    let output = batches.store.published("killed", &done, 160);
    assert!(output.iter().all(is_answer), "{output:#?}");
    assert_kept(&committed, &output);
    assert!(server().is_some_and(|pid| pid != first_server));
}

pub fn an_image_question_is_sent_to_vllm_unasked(tenant: &Tenant) {
    const PAINT: &str = "import sys, base64, pathlib, PIL.Image\n\
        PIL.Image.new('RGB', (512, 64), sys.argv[1]).save(sys.argv[2])\n\
        print(base64.b64encode(pathlib.Path(sys.argv[2]).read_bytes()).decode())";
    let (batches, folder) = (Batches::new(tenant), tempfile::tempdir().unwrap());
    let (python, file) = (
        env::var(PYTHON_VARIABLE).unwrap(),
        folder.path().join("image.png"),
    );
    let paint = |colour| run_program(&python, &["-c", PAINT, colour, file.to_str().unwrap()]);
    let data_url = format!("data:image/png;base64,{}", paint("red"));
    paint("blue");
    batches.pvc().copy(&file, "blue.png");

    let urls = [
        &data_url,
        &format!("pvc://{PVC}/blue.png"),
        "http://127.0.0.1:1/green.png",
    ];
    let requests = urls.map(|url| {
        let parts = json!([
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "What color is this image?"},
        ]);
        (
            CHAT,
            with(
                question(""),
                &json!({"messages": [{"role": "user", "content": parts}]}),
            ),
        )
    });
    let (job, lines) = batches.run(
        "images",
        SMOLVLM,
        &json!({"maxFailedPercent": 50}),
        &requests,
    );
    assert_routed(&job);
    assert_mentions(&content(&lines[0]).to_lowercase(), "red");
    assert_mentions(&content(&lines[1]).to_lowercase(), "blue");
    assert_mentions(&lines[2].to_string(), "mediaHosts");
}

pub fn granite_calls_a_tool_and_answers_alike_on_one_slot_and_on_two(tenant: &Tenant) {
    let batches = Batches::new(tenant);
    let tools = json!({"tools": [weather_tool()], "max_tokens": 48});
    let mut requests = vec![(
        CHAT,
        with(question("What is the weather in Paris?"), &tools),
    )];
    requests.extend(QUESTIONS.map(|it| (CHAT, question(it))));

    // A short context saves 2 GiB of the machine's memory.
    let mut spec = json!({"model": {"uri": GRANITE, "contextLength": 2048}});
    let (narrow, expected) = batches.run("one-slot", GRANITE, &spec, &requests);
    assert_routed(&narrow);
    assert_eq!(weather_call(&expected[0]), json!({"city": "Paris"}));
    assert_eq!(
        body(&expected[0])["choices"][0]["finish_reason"],
        "tool_calls"
    );

    spec["gpusPerWorker"] = json!(2);
    let (wide, lines) = batches.run("two-slots", GRANITE, &spec, &requests);
    assert_eq!(wide.begun().last().unwrap()["gpus"], json!(tenant.gpus));
    let command = format!("/proc/{}/cmdline", server().unwrap());
    assert_mentions(
        &Node::control_plane().run(&["cat", &command]),
        "--tensor-parallel-size=2",
    );
    assert_eq!(weather_call(&lines[0]), weather_call(&expected[0]));
    for (line, expected) in lines.iter().zip(&expected).skip(1) {
        assert_eq!(content(line), content(expected));
    }
}

pub fn a_model_is_not_split_across_slots_that_do_not_divide_its_heads(tenant: &Tenant) {
    submit(
        tenant,
        manifest("odd", SMOLLM2, &["Hello"]),
        &json!({"gpusPerWorker": 2}),
    );
    let job = Job::once(&tenant.kubectl, "odd", "fails", |job| job.is("Failed"));
    assert_mentions(
        text(&job.condition("Failed")["message"]),
        "9 attention heads",
    );
}

pub fn a_reranker_is_sent_to_vllm_unasked(tenant: &Tenant) {
    let documents = [
        "Bananas are yellow.",
        "Paris is the capital of France.",
        "It rained.",
    ];
    let request = (
        "/v1/rerank",
        json!({"query": QUESTIONS[0], "documents": documents}),
    );
    let (job, lines) = Batches::new(tenant).run("rerank", RERANKER, &json!({}), &[request]);
    assert_routed(&job);
    let results = body(&lines[0])["results"].as_array().unwrap();
    assert_eq!((results.len(), &results[0]["index"]), (3, &json!(1)));
    assert!(results[0]["relevance_score"].as_f64() > results[1]["relevance_score"].as_f64());
}

pub fn an_adapter_changes_the_answers_as_on_the_built_in_engine(tenant: &Tenant) {
    let (adapter, folder) = tenant.repository("adapter");
    let shape = Shape {
        layers: 30,
        hidden: 576,
        intermediate: 1536,
        heads: 9,
        kv_heads: 3,
        ..Shape::TINY
    };
    SeededAdapter::new(shape)
        .ranks(&[("q_proj", 8), ("v_proj", 8)])
        .write(&folder)
        .unwrap();
    let answers = |name: &str, runtime: &str, adapter: Value| {
        let mut job = manifest(name, SMOLLM2, &QUESTIONS);
        job["spec"]["model"]["adapter"] = adapter;
        submit(tenant, job, &json!({"runtime": runtime}));
        let job = tenant.succeeded(name);
        [0, 1, 2].map(|index| job.answer(index).to_owned())
    };
    let expected = answers("built-in", "builtin", json!({"uri": adapter}));
    assert_ne!(answers("base", "builtin", Value::Null), expected);
    assert_eq!(answers("vllm", "vllm", json!({"uri": adapter})), expected);
}

/// Runs small batches on a PVC.
struct Batches<'a> {
    tenant: &'a Tenant,
    store: Store,
}

impl<'a> Batches<'a> {
    fn new(tenant: &'a Tenant) -> Self {
        let store = Store::Pvc(Pvc::shared(tenant, PVC));
        Self { tenant, store }
    }

    fn pvc(&self) -> &Pvc {
        let Store::Pvc(pvc) = &self.store else {
            panic!("the batches are on a PVC");
        };
        pvc
    }

    /// `requests` are URLs with their bodies. Returns the job and its output lines.
    fn run(
        &self,
        name: &str,
        model: &str,
        spec: &Value,
        requests: &[(&str, Value)],
    ) -> (Job, Vec<Value>) {
        let lines = requests.iter().enumerate().map(|(n, (url, body))| {
            json!({"custom_id": n.to_string(), "url": url, "body": body}).to_string()
        });
        self.pvc().write(
            &format!("{name}/in.jsonl"),
            &lines.collect::<Vec<_>>().join("\n"),
        );
        submit(
            self.tenant,
            job_at(&format!("pvc://{PVC}"), name, model),
            spec,
        );
        let job = self.tenant.succeeded(name);
        let output = self.store.published(name, &job, requests.len());
        (job, output)
    }
}

fn submit(tenant: &Tenant, mut job: Value, spec: &Value) {
    job["spec"] = with(job["spec"].take(), spec);
    tenant.submit(&job);
}

fn with(mut object: Value, fields: &Value) -> Value {
    (object.as_object_mut().unwrap()).extend(fields.as_object().unwrap().clone());
    object
}

fn question(text: &str) -> Value {
    json!({"messages": [{"role": "user", "content": text}], "max_tokens": 8, "temperature": 0})
}

fn weather_tool() -> Value {
    let city = json!({"city": {"type": "string", "maxLength": 20}});
    json!({"type": "function", "function": {
        "name": "get_weather",
        "description": "Returns the weather in a city.",
        "parameters": {"type": "object", "properties": city, "required": ["city"], "additionalProperties": false},
    }})
}

/// The arguments with which the model called [`weather_tool`].
#[track_caller]
fn weather_call(line: &Value) -> Value {
    let call = &body(line)["choices"][0]["message"]["tool_calls"][0]["function"];
    assert_eq!(call["name"], "get_weather", "{line:#}");
    serde_json::from_str(text(&call["arguments"])).unwrap()
}

#[track_caller]
fn body(line: &Value) -> &Value {
    assert!(is_answer(line), "{line:#}");
    &line["response"]["body"]
}

#[track_caller]
fn content(line: &Value) -> &str {
    text(&body(line)["choices"][0]["message"]["content"])
}

/// The same JSON with each value replaced by its type, and each array by its first item.
fn shape(value: &Value) -> Value {
    match value {
        Value::Object(fields) => fields.iter().map(|(name, it)| (name, shape(it))).collect(),
        Value::Array(items) => items.iter().take(1).map(shape).collect(),
        Value::String(_) => json!("string"),
        Value::Number(_) => json!("number"),
        Value::Bool(_) | Value::Null => value.clone(),
    }
}

fn starts(job: &Job) -> BTreeSet<&str> {
    (job.begun().into_iter())
        .filter_map(|attempt| attempt["start"].as_str())
        .collect()
}

#[track_caller]
fn assert_routed(job: &Job) {
    assert_eq!(job.status["runtime"]["name"], "vllm", "{:#}", job.status);
    assert_mentions(text(&job.status["runtime"]["why"]), "built-in engine");
}

/// The id of the node's `vllm serve` process.
fn server() -> Option<String> {
    let find = "grep --no-messages -lx vllm /proc/[0-9]*/comm | cut -d/ -f3 | sort -n | head -1";
    Some(Node::control_plane().run(&["sh", "-c", find])).filter(|pid| !pid.is_empty())
}
