//! Adapters on a resident base, and on the command line.

use std::fs;

use serde_json::{Value, json};
use warmset_core::{Reason, Report, Start, Tier, Work, Workload};
use warmset_test_models::{Family, SeededAdapter, SeededLlama, Shape};
use warmset_test_s3::{Keys, Server};

use crate::plugin::{serve_command, start, start_on_cpu, work};
use crate::residency::start_on_gpu;
use crate::sandbox::{Sandbox, TINY, file_names, read_json_lines};
use crate::stored_models::{date, start_with_pvcs};
use crate::tasks::{Job, assert_fails, requests};

fn tiny(seed: u64) -> SeededAdapter {
    SeededAdapter::new(Shape::TINY).seed(seed)
}

fn publish(sandbox: &Sandbox, name: &str, adapter: &SeededAdapter) -> String {
    adapter.write(&sandbox.path("hub/test").join(name)).unwrap();
    format!("hf://test/{name}")
}

fn with(adapter: &str, work: Work) -> Work {
    Work {
        adapter: Some(adapter.parse().unwrap()),
        ..work
    }
}

fn ask(adapter: &str) -> Work {
    with(adapter, work(TINY, &["hi"]))
}

fn adapter_revision(report: &Report) -> &str {
    let model = report.model.as_ref().unwrap();
    model.adapter_revision.as_ref().unwrap()
}

#[test]
fn five_adapters_cause_one_load_of_their_base() {
    let sandbox = Sandbox::new();
    let adapters = [1, 2, 3, 4, 5].map(|seed| publish(&sandbox, &format!("a{seed}"), &tiny(seed)));
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    plugin.max_resident_models = 1;
    let reports = adapters.each_ref().map(|uri| plugin.succeed(ask(uri)));
    assert_eq!(reports[0].start, Some(Start::Cold));
    let base = plugin.succeed(work(TINY, &["hi"]));
    assert_eq!(base.model.as_ref().unwrap().adapter_revision, None);
    for (index, report) in reports[1..].iter().chain([&base]).enumerate() {
        assert_eq!(report.start, Some(Start::Warm));
        assert!(
            reports[..=index]
                .iter()
                .all(|it| it.results != report.results)
        );
    }
    assert_eq!(plugin.holds(Tier::Gpu), ["tiny"]);
    let [with, without] = [&reports[0], &base].map(|report| report.footprint.unwrap());
    assert!(with.weight_bytes > without.weight_bytes);
    assert!(with.host.loaded_bytes() > without.host.loaded_bytes());

    for _ in 0..2 {
        assert_eq!(
            plugin.succeed(ask(&adapters[0])).results,
            reports[0].results
        );
    }
    let log = fs::read_to_string(sandbox.path("worker.log")).unwrap();
    assert_eq!(log.matches("loaded an adapter").count(), 6);
    // The plugin would list it as a model on disk.
    assert!(!sandbox.path("cache/v1/test/a1/refs").exists());
}

#[test]
fn an_adapters_chat_template_is_fetched_though_its_weights_are_cached() {
    let sandbox = Sandbox::new();
    let adapter = publish(&sandbox, "chat", &tiny(1));
    fs::write(sandbox.path("hub/test/chat/chat_template.jinja"), "ab").unwrap();
    let run = || sandbox.batch(TINY).flag("--adapter", &adapter).succeeds();
    run();

    let snapshots = sandbox.path("cache/v1/test/chat/snapshots");
    let template = (snapshots.join(&file_names(&snapshots)[0])).join("chat_template.jinja");
    fs::remove_file(fs::canonicalize(&template).unwrap()).unwrap();
    fs::remove_file(&template).unwrap();
    run();
    assert_eq!(fs::read(template).unwrap(), b"ab");
}

#[test]
fn a_job_that_pinned_only_an_adapters_weights_and_config_goes_on() {
    let sandbox = Sandbox::new();
    let folder = sandbox.path("pvcs/data/adapter");
    tiny(1).write(&folder).unwrap();
    fs::write(sandbox.path("pvcs/data/in.jsonl"), requests(1)).unwrap();
    let (_worker, mut plugin) = start_with_pvcs(&sandbox);
    let mut job = Job::new("pvc://data");
    job.work = with("pvc://data/adapter", job.work);
    let job = job.prepared(&mut plugin);

    fs::write(folder.join("tokenizer_config.json"), "{}").unwrap();
    let pinned = plugin.succeed(job.range(0, 1));
    let later = plugin.run("later", job.prepare());
    assert_ne!(adapter_revision(&pinned), adapter_revision(&later));
}

#[test]
fn a_bad_adapter_is_the_jobs_mistake_and_costs_no_download_and_no_warmth() {
    let sandbox = Sandbox::new();
    let dora = publish(&sandbox, "dora", &tiny(0).with(&json!({"use_dora": true})));
    let foreign = publish(&sandbox, "foreign", &SeededAdapter::of(Family::Phi3));
    let infinite = publish(&sandbox, "inf", &tiny(0).with(&json!({"lora_alpha": 1e60})));
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    let refusals = [
        (&*dora, "DoRA"),
        (&foreign, "the model that it was trained on"),
        ("hf://test/absent", "not found"),
        (TINY, "no adapter_config.json"),
        (&infinite, "an infinity"),
    ];
    for (uri, cause) in &refusals[..4] {
        assert_fails(plugin.run("t", ask(uri)), &Reason::InvalidAdapter, cause);
    }
    assert_eq!(sandbox.weight_downloads(), [0; 0]);

    let before = plugin.succeed(work(TINY, &["hi"]));
    for (uri, cause) in refusals {
        let message = assert_fails(plugin.run("t", ask(uri)), &Reason::InvalidAdapter, cause);
        assert!(message.contains(&format!("its adapter {uri}")), "{message}");
        let after = plugin.succeed(work(TINY, &["hi"]));
        assert_eq!(
            (after.start, &after.results),
            (Some(Start::Warm), &before.results)
        );
    }
    let as_model = plugin.run("t", work(&dora, &["hi"]));
    assert_fails(as_model, &Reason::UnsupportedModel, "it is an adapter");
}

#[test]
fn an_adapter_counts_in_admission_and_does_not_follow_its_base_off_the_gpu() {
    let sandbox = Sandbox::new();
    sandbox.publish("other", &SeededLlama::tiny().seed(1));
    let uri = publish(&sandbox, "a", &tiny(0));
    let load = || with(&uri, work(TINY, &[]));
    let (worker, mut plugin) = start_on_gpu(&sandbox, 1024);
    plugin.max_resident_models = 1;
    let alone = plugin.load("tiny").footprint.unwrap();
    let adapted = plugin.succeed(load()).footprint.unwrap();
    plugin.load("other");
    assert_eq!(plugin.holds(Tier::Host), ["tiny"]);
    assert_eq!(plugin.succeed(load()).footprint, Some(adapted));
    let log = fs::read_to_string(sandbox.path("worker.log")).unwrap();
    assert_eq!(log.matches("loaded an adapter").count(), 2);
    drop(worker);

    let between = alone.least_bytes().midpoint(adapted.least_bytes());
    let (_worker, mut plugin) = start_on_gpu(&sandbox, between >> 20);
    plugin.load("tiny");
    let refused = plugin.run("t", load());
    assert_fails(refused, &Reason::InsufficientGpuMemory, "with its adapter");
    assert_eq!(plugin.load("tiny").start, Some(Start::Warm));
}

#[test]
fn a_job_keeps_the_adapter_that_it_began_with_and_names_it_in_each_line() {
    let sandbox = Sandbox::new();
    let save = |seed| {
        tiny(seed).write(&sandbox.path("pvcs/data/lora")).unwrap();
        date(
            &sandbox.path("pvcs/data/lora/adapter_model.safetensors"),
            seed,
        );
    };
    save(1);
    fs::write(sandbox.path("pvcs/data/in.jsonl"), requests(2)).unwrap();
    let (_worker, mut plugin) = start_with_pvcs(&sandbox);
    let uri = "pvc://data/lora";
    let mut job = Job::new("pvc://data");
    job.work = with(uri, job.work);
    let job = job.prepared(&mut plugin);
    let first = plugin.succeed(job.range(0, 1));
    save(2);
    plugin.succeed(job.range(1, 2));

    let newer = plugin.succeed(ask(uri));
    assert_ne!(adapter_revision(&newer), adapter_revision(&first));
    assert_fails(plugin.run("t", job.range(0, 2)), &Reason::ModelChanged, uri);

    plugin.succeed(job.finalize(None));
    let base = &first.model.as_ref().unwrap().revision;
    let named = format!("{base}+adapter:{}", adapter_revision(&first));
    let lines = read_json_lines(&sandbox.path("pvcs/data/out.jsonl"));
    let fingerprint = |line: &Value| line["response"]["body"]["system_fingerprint"].clone();
    assert_eq!(
        lines.iter().map(fingerprint).collect::<Vec<_>>(),
        [&*named; 2]
    );
}

#[test]
fn a_resumed_job_gets_its_adapter_from_the_cache_once_the_bucket_has_another() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    let upload = |seed| {
        let folder = sandbox.path("upload");
        tiny(seed).write(&folder).unwrap();
        for name in file_names(&folder) {
            server.put(
                &format!("lora/{name}"),
                fs::read(folder.join(&name)).unwrap(),
            );
        }
    };
    let keys = Keys::READER.environment(&server.endpoint());
    let (_worker, mut plugin) = start(&sandbox, serve_command(&sandbox, "cpu").envs(keys));
    upload(1);
    let first = plugin.succeed(ask("s3://data/lora"));
    upload(2);
    assert_ne!(plugin.succeed(ask("s3://data/lora")).results, first.results);
    let resumed = Work {
        revisions: first.model.map(|model| model.revisions()),
        ..ask("s3://data/lora")
    };
    assert_eq!(plugin.succeed(resumed.clone()).results, first.results);

    plugin.succeed(work(TINY, &["hi"]));
    for repository in file_names(&sandbox.path("cache/v1/s3:")) {
        fs::remove_dir_all(sandbox.path(&format!("cache/v1/s3:/{repository}/blobs"))).unwrap();
    }
    assert_fails(plugin.run("t", resumed), &Reason::ModelChanged, "adapter");
}

#[test]
fn the_commands_take_an_adapter_from_the_hub_or_a_folder() {
    let sandbox = Sandbox::new();
    let uri = publish(&sandbox, "a", &tiny(0));
    let batch = |adapter| sandbox.batch(TINY).flag("--adapter", adapter);
    let (base, adapted) = (sandbox.batch(TINY).succeeds(), batch(&uri).succeeds());
    assert_ne!(adapted.text(0), base.text(0));
    assert_eq!(batch("../hub/test/a").succeeds().text(0), adapted.text(0));
    batch(".").fails_with("its adapter .: there is no adapter_config.json");

    let mut inspect = sandbox.worker();
    inspect.args([
        "inspect",
        "--json",
        "--device=cpu",
        "--model",
        TINY,
        "--adapter",
        &uri,
    ]);
    let verdict: Value = serde_json::from_slice(&inspect.output().unwrap().stdout).unwrap();
    let revision = verdict["adapter"]["revision"].as_str().unwrap();
    assert_eq!(
        adapted.commit(),
        format!("{}+adapter:{revision}", base.commit())
    );
}

#[test]
fn an_embedding_model_comes_whole_from_anywhere_and_only_for_its_workload() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    for folder in ["hub/test/bert", "pvcs/data/bert"] {
        Family::Bert.write(&sandbox.path(folder)).unwrap();
    }
    let folder = sandbox.path("pvcs/data/bert");
    let names = file_names(&folder).into_iter();
    for name in names.map(|name| name.replace("1_Pooling", "1_Pooling/config.json")) {
        server.put(
            &format!("bert/{name}"),
            fs::read(folder.join(&name)).unwrap(),
        );
    }
    let mut command = serve_command(&sandbox, "cpu");
    command.envs(Keys::READER.environment(&server.endpoint()));
    let (_worker, mut plugin) = start(
        &sandbox,
        command.env("WARMSET_PVC_MOUNT_DIR", sandbox.path("pvcs")),
    );
    let embed = |uri| Work {
        workload: Workload::Embedding,
        ..work(uri, &["hi"])
    };
    let wrong = Reason::UnsupportedModel;
    let on_pvc = plugin.succeed(embed("pvc://data/bert"));
    for uri in ["hf://test/bert", "s3://data/bert"] {
        assert_fails(
            plugin.run("t", work(uri, &["hi"])),
            &wrong,
            "set spec.workload",
        );
        assert_eq!(plugin.succeed(embed(uri)).results, on_pvc.results);
        assert_fails(
            plugin.run("t", work(uri, &["hi"])),
            &wrong,
            "set spec.workload",
        );
        assert_eq!(plugin.succeed(work(uri, &[])).start, Some(Start::Warm));
    }
    assert_fails(plugin.run("t", embed(TINY)), &wrong, "makes no embeddings");

    let pooling = json!({"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false});
    fs::write(folder.join("1_Pooling/config.json"), pooling.to_string()).unwrap();
    assert_ne!(
        plugin.succeed(embed("pvc://data/bert")).results,
        on_pvc.results
    );
}
