//! A worker pod's process, on the CPU.

use std::fs::{self, File};

use rustix::process::Signal;
use serde_json::json;
use warmset_core::limits::{MAX_PROMPTS, MAX_QUEUED_TASKS};
use warmset_core::{FinishReason, Reason, Report, Requests, Stage, Start, Work};
use warmset_test_hub::Fault;
use warmset_test_models::SeededLlama;
use warmset_wire::space::{MIN_FREE_PERCENT_VARIABLE, REQUESTS_FOLDER, requested_bytes};

use crate::plugin::{Plugin, serve_command, start, start_on_cpu, work};
use crate::sandbox::{Process, Sandbox, TINY, chat, cut_in_half, eventually};
use crate::tasks::{assert_fails, success};

/// Keeps the engine busy for far longer than a test waits.
fn endless() -> Work {
    let mut work = work(TINY, &["hello"].repeat(100 * MAX_PROMPTS));
    work.parameters.max_tokens = Some(400);
    work
}

#[test]
fn a_model_is_cold_once_and_answers_as_a_batch_does() {
    let sandbox = Sandbox::new();
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    let mut task = work(TINY, &["one", "two"]);
    task.parameters.system = Some("Be brief.".into());
    task.parameters.temperature = Some(1.5);
    task.parameters.seed = Some(-3);
    let cold = plugin.run("cold", task.clone());
    let model = cold.model.clone().unwrap();
    assert_eq!((cold.start, model.context_length), (Some(Start::Cold), 512));
    assert_eq!(
        cold.requests,
        Requests {
            total: 2,
            completed: 2,
            failed: 0
        }
    );
    assert!(
        cold.load_seconds
            .is_some_and(|load| load > 0.0 && load <= cold.usage.gpu_seconds)
    );
    assert_eq!(
        (&plugin.residency[0].uri, &plugin.residency[0].revision),
        (&task.model, &model.revision)
    );

    let warm = plugin.run("warm", task);
    assert_eq!(
        (warm.start, &warm.results),
        (Some(Start::Warm), &cold.results)
    );

    let requests = ["one", "two"].map(|prompt| {
        let messages = json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]);
        chat(prompt, &json!({"messages": messages, "temperature": 1.5, "seed": -3, "ignore_eos": false}))
    });
    let batch = sandbox.batch(TINY).lines(&requests).succeeds();
    let total = |name| {
        (0..2)
            .map(|index| batch.body(index)["usage"][name].as_u64().unwrap())
            .sum()
    };
    assert_eq!(cold.results[1].text.as_deref(), Some(batch.text(1)));
    assert_eq!(model.revision, batch.commit());
    assert_eq!(
        (cold.usage.prompt_tokens, cold.usage.completion_tokens),
        (total("prompt_tokens"), total("completion_tokens"))
    );
}

#[test]
fn warm_tasks_spare_the_hub_and_still_notice_a_push() {
    let sandbox = Sandbox::new();
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    let old = plugin.run("first", work(TINY, &["hello"]));
    sandbox.publish("tiny", &SeededLlama::tiny().seed(99));

    let mut tasks = 0;
    let new = eventually(|| {
        tasks += 1;
        Some(plugin.run(&tasks.to_string(), work(TINY, &["hello"])))
            .filter(|new| new.model != old.model)
    });
    assert_eq!(new.start, Some(Start::Cold));
    assert_ne!(new.results, old.results);
    assert_eq!(plugin.residency.len(), 1);
    assert_eq!(plugin.residency[0].revision, new.model.unwrap().revision);
    assert!(tasks > 1 && sandbox.requests_to("/revision/").len() == 2);
}

#[test]
fn a_model_that_cannot_be_had_gives_its_reason_and_evicts_nothing() {
    let sandbox = Sandbox::new();
    sandbox.publish_mamba();
    sandbox.publish("gated", &SeededLlama::tiny());
    sandbox.hub.inject("/gated/resolve/", Fault::Gated, 1);
    sandbox
        .hub
        .inject("/busy/", Fault::RetryAfter { seconds: 86_400 }, 1);
    sandbox.publish("blocked", &SeededLlama::tiny());
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    plugin.run("first", work(TINY, &["hello"]));
    File::create(sandbox.path("cache/v1/test/blocked")).unwrap();

    for (name, reason, cause) in [
        ("tinny", Reason::ModelNotFound, "spelling"),
        ("tiny@v9", Reason::ModelNotFound, "v9"),
        ("gated", Reason::ModelAccessDenied, "gated"),
        ("mamba", Reason::UnsupportedModel, "Mamba"),
        ("busy", Reason::HubUnavailable, "429"),
        ("blocked", Reason::CacheUnavailable, "cache"),
    ] {
        let uri = format!("hf://test/{name}");
        let failure = plugin.run(name, work(&uri, &["hello"])).failure.unwrap();
        assert_eq!(failure.reason, reason, "{failure}");
        assert!(
            failure.message.contains(&uri) && failure.message.contains(cause),
            "{failure}"
        );
        assert!(!failure.message.contains("HF_ENDPOINT"), "{failure}");
    }
    assert_eq!(
        plugin.run("last", work(TINY, &["hello"])).start,
        Some(Start::Warm)
    );
}

#[test]
fn weights_that_are_cut_off_at_the_hub_fail_the_task_and_not_the_worker() {
    let sandbox = Sandbox::new();
    cut_in_half(
        &sandbox
            .publish("cut", &SeededLlama::tiny())
            .join("model.safetensors"),
    );
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    plugin.run("first", work(TINY, &["hello"]));

    let failure = plugin
        .run("cut", work("hf://test/cut", &["hello"]))
        .failure
        .unwrap();
    assert_eq!(failure.reason, Reason::CorruptModel);
    assert!(failure.message.contains("model.safetensors"), "{failure}");
    let last = plugin.run("last", work(TINY, &["hello"]));
    assert_eq!((last.verdict(), last.start), (Ok(()), Some(Start::Warm)));
}

#[test]
fn a_model_with_no_tokenizer_costs_no_weights() {
    let sandbox = Sandbox::new();
    fs::remove_file(sandbox.path("hub/test/tiny/tokenizer.json")).unwrap();
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    let failure = plugin.run("task", work(TINY, &["hello"])).failure.unwrap();
    assert_eq!(failure.reason, Reason::UnsupportedModel);
    assert!(failure.message.contains("tokenizer.json"), "{failure}");
    assert!(sandbox.weight_downloads().is_empty());
}

#[test]
fn a_task_is_reported_while_the_hub_keeps_it_waiting() {
    let sandbox = Sandbox::new();
    (sandbox.hub).inject("/revision/", Fault::RateLimit { seconds: 300 }, 1);
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    plugin.assign("task", work(TINY, &["hello"]));
    let first = plugin.wait_for("task", |_| true);
    assert_eq!((first.stage, first.start), (Stage::Loading, None));
}

#[test]
fn a_task_past_the_queues_bound_is_refused_and_the_rest_keep_their_turn() {
    let sandbox = Sandbox::new();
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    plugin.assign("0", endless());
    for task in 1..MAX_QUEUED_TASKS {
        plugin.assign(&task.to_string(), work(TINY, &["hello"]));
    }
    let failure = plugin.run("extra", work(TINY, &["hello"])).failure.unwrap();
    assert_eq!(failure.reason, Reason::WorkerBusy);

    plugin.cancel("0");
    for task in 1..MAX_QUEUED_TASKS {
        let report = plugin.wait_for(&task.to_string(), Report::is_finished);
        assert_eq!(report.verdict(), Ok(()));
    }
}

#[test]
fn a_long_prompt_fails_alone_and_only_the_default_limit_gives_way() {
    let sandbox = Sandbox::new();
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    let template_tokens = plugin
        .run("measure", work(TINY, &["x"]))
        .usage
        .prompt_tokens
        - 1;
    let nearly_full = "x".repeat(usize::try_from(511 - template_tokens).unwrap());
    let mut task = work(TINY, &[&"secret ".repeat(100), &nearly_full]);

    let stated = plugin.run("stated", task.clone());
    assert_eq!(
        stated.requests,
        Requests {
            total: 2,
            completed: 0,
            failed: 2
        }
    );
    assert_eq!(stated.verdict().unwrap_err().reason, Reason::PromptTooLong);

    task.parameters.max_tokens = None;
    let default = plugin.run("default", task);
    assert_eq!(
        default.results[0].error.as_ref().unwrap().reason,
        Reason::PromptTooLong
    );
    assert_eq!(default.results[1].finish_reason, Some(FinishReason::Length));
    assert_eq!(default.usage.completion_tokens, 1);

    let said = format!(
        "{default:?}{}",
        fs::read_to_string(sandbox.path("worker.log")).unwrap()
    );
    assert!(!said.contains("secret"), "{said}");
}

#[test]
fn cancelling_stops_a_task_whether_it_runs_or_waits() {
    let sandbox = Sandbox::new();
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    plugin.assign("running", endless());
    plugin.assign("queued", endless());
    let progress = plugin.wait_for("running", |report| report.requests.completed > 0);
    assert_eq!(
        (progress.stage, progress.results.len()),
        (Stage::Generating, 0)
    );
    plugin.cancel("queued");
    plugin.cancel("running");

    let next = plugin.run("next", work(TINY, &["hello"]));
    assert_eq!((next.start, next.results.len()), (Some(Start::Warm), 1));
}

#[test]
fn a_stopped_task_reports_the_prompts_that_it_has_answered() {
    let sandbox = Sandbox::new();
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    plugin.assign("running", endless());
    plugin.assign("queued", endless());
    let progress = plugin.wait_for("running", |report| report.requests.completed > 0);
    let mut stop = |task| {
        plugin.stop(task);
        let report = plugin.wait_for(task, Report::is_finished);
        assert_fails(report.clone(), &Reason::Preempted, "preempted");
        report
    };
    assert_eq!(stop("queued").requests.done(), 0);
    let stopped = stop("running");
    assert!(stopped.requests.completed >= progress.requests.completed);
    assert_eq!(stopped.results.len() as u64, stopped.requests.completed);

    let next = plugin.run("next", work(TINY, &["hello"]));
    assert_eq!((next.start, next.results.len()), (Some(Start::Warm), 1));
}

#[test]
fn a_prompt_past_its_time_limit_is_an_error_result() {
    let sandbox = Sandbox::new();
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    let mut task = work(TINY, &["hello"]);
    task.request_timeout_seconds = Some(0);
    let report = success(plugin.run("hurried", task));
    let error = report.results[0].error.clone().unwrap();
    assert_eq!(
        (error.reason, report.requests.failed),
        (Reason::RequestTimedOut, 1)
    );
}

#[test]
fn cancelling_stops_a_download() {
    let sandbox = Sandbox::new();
    sandbox.publish("slow", &SeededLlama::tiny());
    sandbox
        .hub
        .inject("/cdn/test/slow/", Fault::RateLimit { seconds: 300 }, 1);
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    plugin.assign("slow", work("hf://test/slow", &["hello"]));
    assert_eq!(plugin.wait_for("slow", |_| true).stage, Stage::Loading);
    eventually(|| sandbox.weight_downloads().pop());
    plugin.cancel("slow");

    assert_eq!(plugin.run("next", work(TINY, &["hello"])).verdict(), Ok(()));
    assert_eq!(sandbox.weight_downloads().len(), 2);
}

#[test]
fn work_goes_on_without_the_plugin_and_is_replayed_until_acknowledged() {
    let sandbox = Sandbox::new();
    sandbox
        .hub
        .inject("/cdn/", Fault::RetryAfter { seconds: 2 }, 1);
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    plugin.assign("task", work(TINY, &["hello"]));
    plugin.wait_for("task", |_| true);
    drop(plugin);
    eventually(|| {
        fs::read_to_string(sandbox.path("worker.log"))
            .unwrap()
            .find("finished")
    });

    let mut plugin = Plugin::accept(&sandbox);
    assert_eq!(plugin.held, ["task"]);
    let report = plugin.wait_for("task", Report::is_finished);
    assert_eq!((report.verdict(), plugin.residency.len()), (Ok(()), 1));
    plugin.assign("task", endless());
    drop(plugin);

    let mut plugin = Plugin::accept(&sandbox);
    assert_eq!(plugin.wait_for("task", |_| true), report);
    plugin.acknowledge("task");
    drop(plugin);
    assert!(Plugin::accept(&sandbox).held.is_empty());
}

#[test]
fn a_second_worker_waits_for_the_device_until_sigterm_ends_the_first() {
    let sandbox = Sandbox::new();
    let (mut first, mut plugin) = start_on_cpu(&sandbox);
    plugin.assign("running", endless());
    plugin.wait_for("running", |report| report.stage == Stage::Generating);

    let log = sandbox.path("second.log");
    let _second = Process(
        serve_command(&sandbox, "cpu")
            .stderr(File::create(&log).unwrap())
            .spawn()
            .unwrap(),
    );
    eventually(|| {
        fs::read_to_string(&log)
            .unwrap()
            .find("waiting for the device")
    });
    first.signal(Signal::TERM);
    assert!(first.exit_status().success());
    assert_eq!(
        Plugin::accept(&sandbox)
            .run("next", work(TINY, &["hello"]))
            .verdict(),
        Ok(())
    );
}

#[test]
fn the_built_in_engine_refuses_several_devices() {
    let sandbox = Sandbox::new();
    let (_worker, mut plugin) = start(&sandbox, &mut serve_command(&sandbox, "cpu,cpu"));
    let report = plugin.run("task", work(TINY, &["hello"]));
    assert_fails(report, &Reason::UnsupportedModel, "this worker has 2");
}

#[test]
fn a_download_asks_the_plugin_for_space_and_never_takes_the_disks_reserve() {
    let sandbox = Sandbox::new();
    let mut command = serve_command(&sandbox, "cpu");
    let (_worker, mut plugin) = start(&sandbox, command.env(MIN_FREE_PERCENT_VARIABLE, "100"));
    plugin.assign("full", work(TINY, &["hello"]));
    let requests = sandbox.path("cache").join(REQUESTS_FOLDER);
    for _ in 0..3 {
        let request = eventually(|| fs::read_dir(&requests).ok()?.next()?.ok());
        assert!(requested_bytes(request.file_name().to_str().unwrap()) > Some(0));
        fs::remove_file(request.path()).unwrap();
    }
    let report = plugin.wait_for("full", Report::is_finished);
    assert_fails(
        report,
        &Reason::CacheUnavailable,
        "minFreeDiskPercent is 100",
    );
    assert_eq!(sandbox.weight_downloads(), [0; 0]);
}

#[test]
fn an_inline_prompts_error_has_none_of_the_chat_templates_words() {
    let sandbox = Sandbox::new();
    let template = "{{ raise_exception(messages[0].content) }}";
    fs::write(sandbox.path("hub/test/tiny/chat_template.jinja"), template).unwrap();
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    let mut report = success(plugin.run("task", work(TINY, &["a secret"])));
    let error = report.results.remove(0).error.unwrap();
    assert_eq!(error.reason, Reason::InvalidRequest);
    assert!(error.message.contains("chat template"), "{error}");
    assert!(!error.message.contains("secret"), "{error}");
}

#[test]
fn a_response_format_that_no_prompt_could_use_fails_the_task() {
    let sandbox = Sandbox::new();
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    let mut task = work(TINY, &["a", "b"]);
    let wrapped_twice = json!({"name": "n", "schema": {"schema": {"type": "object"}}});
    let format = json!({"type": "json_schema", "json_schema": wrapped_twice});
    task.parameters.response_format = serde_json::from_value(format).unwrap();
    let report = plugin.run("task", task);
    assert_fails(report, &Reason::InvalidRequest, "put the schema itself");
}
