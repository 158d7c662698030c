//! A change of model puts a server to sleep, if that frees its GPUs.

use std::fs::{self, File};
use std::path::Path;

use serde_json::{Value, json};
use warmset_core::{ModelUri, Start, Tier};
use warmset_test_models::SeededLlama;

use super::Pod;
use crate::tasks::success;

/// Its servers hold 800 MiB of each GPU while they are awake, and 20 MiB while they sleep.
fn sleeping(mut env: Value) -> Value {
    for (name, value) in [
        ("SLEEP", "$(sleep)"),
        ("AWAKE_MIB", "800"),
        ("ASLEEP_MIB", "20"),
    ] {
        (env.as_object_mut().unwrap().entry(name)).or_insert(value.into());
    }
    let sleep = json!({"path": "/sleep?level=1", "wakePath": "/wake_up"});
    json!({"env": env, "sleep": sleep, "footprint": {"from": "Measured"}})
}

fn uri(name: &str) -> ModelUri {
    format!("pvc://data/{name}").parse().unwrap()
}

impl Pod {
    /// Returns the tier that the model came from.
    #[track_caller]
    fn switch_to(&mut self, name: &str) -> Tier {
        if fs::create_dir(self.file(name)).is_ok() {
            SeededLlama::tiny().write(&self.file(name)).unwrap();
        }
        self.work.model = uri(name);
        let report = success(self.ask(&["a"]));
        let tier = report.loaded_from.unwrap();
        assert_eq!(report.start == Some(Start::Warm), tier == Tier::Gpu);
        tier
    }

    #[track_caller]
    fn assert_holds(&self, awake: &str, asleep: &[&str]) {
        let held = |tier| {
            let models = self.plugin.residency.iter().filter(|it| it.tier == tier);
            let mut uris: Vec<_> = models.map(|it| it.uri.clone()).collect();
            uris.sort_by_key(ToString::to_string);
            uris
        };
        assert_eq!(held(Tier::Gpu), [uri(awake)]);
        assert_eq!(
            held(Tier::Host),
            asleep.iter().map(|it| uri(it)).collect::<Vec<_>>()
        );
        let is_alive = |start: &&Value| Path::new(&format!("/proc/{}", start["pid"])).exists();
        assert_eq!(
            self.starts().iter().filter(is_alive).count(),
            asleep.len() + 1
        );
    }

    #[track_caller]
    fn assert_logged(&self, words: &str) {
        let log = fs::read_to_string(self.sandbox.path("worker.log")).unwrap();
        assert!(log.contains(words), "{log}");
    }
}

#[test]
fn a_server_sleeps_in_the_host_tier_and_is_woken_for_its_model() {
    let mut pod = Pod::on_gpus(&[100; 3], &sleeping(json!({})));
    assert_eq!(["a", "b"].map(|it| pod.switch_to(it)), [Tier::Disk; 2]);
    pod.assert_holds("b", &["a"]);
    assert_eq!(
        ["a", "a", "b"].map(|it| pod.switch_to(it)),
        [Tier::Host, Tier::Gpu, Tier::Host]
    );
    pod.assert_holds("b", &["a"]);

    // The second server's share leaves out what the first keeps.
    let options: Vec<_> = pod
        .starts()
        .iter()
        .map(|it| it["options"].clone())
        .collect();
    assert_eq!(options, [json!(["--mib=810"]), json!(["--mib=791"])]);
    let awake = pod.plugin.residency.iter().find(|it| it.tier == Tier::Gpu);
    assert_eq!(awake.unwrap().bytes, (3 * 800) << 20);
}

#[test]
fn a_server_that_does_not_free_every_gpu_is_stopped() {
    for (env, words) in [
        (json!({"ASLEEP_MIB": "800"}), "it kept 2400 MiB of 2400 MiB"),
        (
            json!({"ASLEEP_MIB": "0,0,300"}),
            "it kept 300 MiB of 2400 MiB",
        ),
        (
            json!({"FAULT": "fail /sleep"}),
            "asked to sleep, it answered 500",
        ),
    ] {
        let mut pod = Pod::on_gpus(&[100; 3], &sleeping(env));
        assert_eq!(["a", "b"].map(|it| pod.switch_to(it)), [Tier::Disk; 2]);
        pod.assert_holds("b", &[]);
        pod.assert_logged(words);
    }
}

#[test]
fn a_server_with_no_kv_cache_may_keep_most_of_its_memory_but_not_its_weights() {
    for (asleep_mib, sleepers) in [("300", &["encoder"][..]), ("400", &[])] {
        let mut pod = Pod::on_gpus(
            &[100],
            &sleeping(json!({"AWAKE_MIB": "400", "ASLEEP_MIB": asleep_mib})),
        );
        let folder = pod.file("encoder");
        fs::create_dir(&folder).unwrap();
        SeededLlama::tiny().write(&folder).unwrap();
        fs::write(
            folder.join("config.json"),
            r#"{"architectures": ["BertModel"]}"#,
        )
        .unwrap();
        assert_eq!(
            ["encoder", "b"].map(|it| pod.switch_to(it)),
            [Tier::Disk; 2]
        );
        pod.assert_holds("b", sleepers);
    }
}

#[test]
fn a_server_that_does_not_wake_is_started_again() {
    for (fault, words) in [
        ("fail /wake_up", "asked to wake, it answered 500"),
        ("ignore /wake_up", "waking did not bring its weights back"),
        ("hang /wake_up", "did not answer within 3 s"),
    ] {
        let mut runtime = sleeping(json!({"FAULT": fault}));
        runtime["hangSeconds"] = json!(if fault.starts_with("hang") { 3 } else { 100 });
        let mut pod = Pod::on_gpus(&[100], &runtime);
        assert_eq!(["a", "b", "a"].map(|it| pod.switch_to(it)), [Tier::Disk; 3]);
        pod.assert_holds("a", &["b"]);
        pod.assert_logged(words);
    }
}

#[test]
fn the_listed_server_is_evicted_first_and_then_the_least_recently_used() {
    let mut pod = Pod::on_gpus(&[100], &sleeping(json!({})));
    assert_eq!(
        ["a", "b", "c", "d"].map(|it| pod.switch_to(it)),
        [Tier::Disk; 4]
    );
    pod.assert_holds("d", &["b", "c"]);
    pod.work.model = uri("c");
    pod.work.evict = vec![pod.work.model_key()];
    pod.switch_to("a");
    pod.assert_holds("a", &["b", "d"]);
    pod.plugin.max_resident_models = 1;
    assert_eq!(pod.switch_to("b"), Tier::Host);
    pod.assert_holds("b", &[]);
}

#[test]
fn a_sleeper_is_stopped_if_another_server_needs_what_it_keeps() {
    let mut runtime = sleeping(json!({"ASLEEP_MIB": "150", "AWAKE_MIB": "700"}));
    let mut pod = Pod::on_gpus(&[100], &runtime);
    // The first was given 810 of the 900 MiB, and the second keeps 150.
    let tiers = ["a", "b", "a"].map(|it| pod.switch_to(it));
    assert_eq!(tiers, [Tier::Disk, Tier::Disk, Tier::Host]);
    pod.assert_holds("a", &[]);

    runtime["footprint"] = json!({"overheadMiB": 800});
    let mut pod = Pod::on_gpus(&[100], &runtime);
    assert_eq!(["a", "b"].map(|it| pod.switch_to(it)), [Tier::Disk; 2]);
    pod.assert_holds("b", &[]);
}

#[test]
fn a_server_that_runs_out_of_memory_beside_a_sleeper_is_tried_alone() {
    let mut pod = Pod::on_gpus(&[100], &sleeping(json!({"AWAKE_MIB": "890"})));
    assert_eq!(["a", "b"].map(|it| pod.switch_to(it)), [Tier::Disk; 2]);
    pod.assert_holds("b", &[]);
    pod.assert_logged("to try again after CudaOutOfMemory");
}

#[test]
fn a_server_does_not_sleep_in_a_pod_that_cannot_hold_its_weights() {
    let mut pod = Pod::on_gpus(&[100], &sleeping(json!({})));
    fs::create_dir(pod.file("huge")).unwrap();
    let weights = File::create(pod.file("huge/model.safetensors")).unwrap();
    weights.set_len(4 << 40).unwrap();
    assert_eq!(["huge", "b"].map(|it| pod.switch_to(it)), [Tier::Disk; 2]);
    pod.assert_holds("b", &[]);
    pod.assert_logged("raise the runtime's memory");
}

#[test]
fn a_server_on_a_cpu_is_not_told_that_it_may_sleep() {
    let mut pod = Pod::new(&sleeping(json!({})));
    assert_eq!(["a", "b"].map(|it| pod.switch_to(it)), [Tier::Disk; 2]);
    pod.assert_holds("b", &[]);
    assert_eq!(pod.starts()[0]["env"].get("SLEEP"), None);
}

#[test]
fn a_request_cannot_put_its_server_to_sleep() {
    let mut runtime = sleeping(json!({}));
    runtime["footprint"] = json!({"overheadMiB": 0});
    let mut pod = Pod::on_gpus(&[100], &runtime);
    let urls = [
        "/v1/completions",
        "/sleep?level=1",
        "/v1/completions/../../sleep",
        "/wake_up",
    ];
    let requests = urls.map(|url| (url, json!({"prompt": "a"})));
    let (_, lines) = pod.batch_of(&[requests.clone(), requests].concat());
    let is_refused = |line: &&Value| line["error"]["code"] == "invalid_url";
    assert_eq!(lines.iter().filter(is_refused).count(), 6, "{lines:?}");
    assert!(!pod.sandbox.path("notes/controlled").exists());
}
