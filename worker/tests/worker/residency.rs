//! Several models in one worker: which stay, which give way, and where they go.

use std::fs::{self, File};
use std::time::SystemTime;

use warmset_core::limits::MAX_MODELS_IN_MEMORY;
use warmset_core::{Reason, Report, Start, Tier, Work};
use warmset_mocks::cuda;
use warmset_test_models::{SeededLlama, Shape};

use crate::gpu::{OTHER, OURS, serve_with_gpus};
use crate::plugin::{Plugin, start, start_on_cpu, work};
use crate::sandbox::{Process, Sandbox};

/// A sandbox whose hub has these models, each with its own weights.
pub fn sandbox_with(names: &[&str], shape: Shape) -> Sandbox {
    let sandbox = Sandbox::new();
    for (seed, name) in (1..).zip(names) {
        sandbox.publish(name, &SeededLlama::new(shape).seed(seed));
    }
    sandbox
}

pub fn start_on_gpu(sandbox: &Sandbox, memory_mib: u64) -> (Process, Plugin) {
    let mut command = serve_with_gpus(sandbox, &format!("{OTHER},{OURS}"));
    let memory_bytes = (memory_mib << 20).to_string();
    start(sandbox, command.env(cuda::MEMORY_BYTES, memory_bytes))
}

pub fn loading(name: &str) -> Work {
    work(&format!("hf://test/{name}"), &[])
}

impl Plugin {
    #[track_caller]
    pub fn succeed(&mut self, work: Work) -> Report {
        let report = self.run("task", work);
        assert_eq!(report.verdict(), Ok(()));
        report
    }

    #[track_caller]
    pub fn load(&mut self, name: &str) -> Report {
        self.succeed(loading(name))
    }

    #[track_caller]
    pub fn ask(&mut self, name: &str) -> Report {
        let mut work = work(&format!("hf://test/{name}"), &["hi"]);
        work.parameters.max_tokens = Some(3);
        self.succeed(work)
    }

    pub fn holds(&self, tier: Tier) -> Vec<&str> {
        let models = self.residency.iter().filter(|model| model.tier == tier);
        models.map(|model| model.uri.name()).collect()
    }
}

#[test]
fn two_models_stay_warm_and_keep_their_own_answers() {
    let sandbox = sandbox_with(&["a", "b"], Shape::TINY);
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    let cold = ["a", "b"].map(|name| plugin.ask(name));
    assert_ne!(cold[0].results, cold[1].results);
    assert_eq!(plugin.holds(Tier::Gpu), ["a", "b"]);

    for (name, cold) in ["a", "b"].into_iter().zip(cold) {
        let warm = plugin.ask(name);
        assert_eq!((cold.start, cold.loaded_from), (Some(Start::Cold), None));
        assert_eq!(warm.start, Some(Start::Warm));
        assert_eq!(warm.loaded_from, Some(Tier::Gpu));
        assert_eq!(warm.results, cold.results);
    }
}

#[test]
fn a_task_with_no_prompts_leaves_its_model_warm() {
    let sandbox = sandbox_with(&["a"], Shape::TINY);
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    let ahead = plugin.load("a");
    assert_eq!((ahead.requests.total, ahead.usage.prompt_tokens), (0, 0));
    assert_eq!(
        ahead.footprint.unwrap().weight_bytes,
        plugin.residency[0].bytes
    );
    assert_eq!(plugin.ask("a").start, Some(Start::Warm));
}

#[test]
fn past_the_limit_the_tasks_order_decides_and_then_the_last_use() {
    let sandbox = sandbox_with(&["a", "b", "c", "d"], Shape::TINY);
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    for name in ["a", "b", "c", "a", "d"] {
        plugin.load(name);
    }
    assert_eq!(plugin.holds(Tier::Gpu), ["a", "c", "d"]);

    let evict = ["absent", "d", "c"].map(|name| loading(name).model.key());
    let back = plugin.succeed(Work {
        evict: evict.into(),
        ..loading("b")
    });
    assert_eq!(back.loaded_from, Some(Tier::Disk));
    assert_eq!(plugin.holds(Tier::Gpu), ["a", "b", "c"]);

    plugin.max_resident_models = 1;
    assert_eq!(plugin.load("c").start, Some(Start::Warm));
    assert_eq!(plugin.residency.len(), 1);
}

#[test]
fn a_gpu_parks_what_it_evicts_and_wakes_it_without_the_disk() {
    let sandbox = sandbox_with(&["a", "b"], Shape::TINY);
    let (_worker, mut plugin) = start_on_gpu(&sandbox, 1024);
    plugin.max_resident_models = 1;
    let first = plugin.ask("a");
    plugin.load("b");
    assert_eq!(plugin.holds(Tier::Host), ["a"]);

    fs::remove_dir_all(sandbox.path("cache/v1/test/a/blobs")).unwrap();
    let woken = plugin.ask("a");
    assert_eq!(woken.start, Some(Start::Cold));
    assert_eq!(woken.loaded_from, Some(Tier::Host));
    assert_eq!(woken.results, first.results);
    assert_eq!(plugin.holds(Tier::Gpu), ["a"]);
    assert_eq!(plugin.holds(Tier::Host), ["b"]);
}

#[test]
fn parked_models_are_bounded_in_number() {
    let names: Vec<_> = (0..=MAX_MODELS_IN_MEMORY).map(|n| n.to_string()).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let sandbox = sandbox_with(&names, Shape::TINY);
    let (_worker, mut plugin) = start_on_gpu(&sandbox, 1024);
    for name in names {
        plugin.load(name);
    }
    assert_eq!(plugin.residency.len(), MAX_MODELS_IN_MEMORY);
    assert!(!plugin.holds(Tier::Host).contains(&"0"));
}

#[test]
fn a_full_gpu_evicts_only_what_it_must_and_no_context_is_cut() {
    let shape = Shape {
        layers: 32,
        ..Shape::TINY
    };
    let sandbox = sandbox_with(&["a", "b", "c"], shape);
    let footprint = start_on_gpu(&sandbox, 1024).1.load("a").footprint.unwrap();
    let two_and_a_half = footprint.full_bytes() + footprint.weight_bytes * 3 / 2;

    let (_worker, mut plugin) = start_on_gpu(&sandbox, two_and_a_half >> 20);
    for name in ["a", "b", "c", "b"] {
        assert_eq!(plugin.load(name).model.unwrap().context_length, 512);
    }
    assert_eq!(plugin.holds(Tier::Gpu), ["b", "c"]);
    assert_eq!(plugin.holds(Tier::Host), ["a"]);
}

#[test]
fn a_model_that_cannot_fit_shows_its_terms_and_evicts_nothing() {
    let shape = Shape {
        intermediate: 32_768,
        ..Shape::TINY
    };
    let sandbox = sandbox_with(&["large"], shape);
    let (_worker, mut plugin) = start_on_gpu(&sandbox, 64);
    plugin.max_resident_models = 1;
    plugin.load("tiny");

    let refused = plugin.run("large", loading("large"));
    let failure = refused.failure.unwrap();
    assert_eq!(failure.reason, Reason::InsufficientGpuMemory);
    assert!(failure.message.contains("weights 73 MiB"), "{failure}");
    assert_eq!(sandbox.weight_downloads().len(), 1);
    assert!(refused.usable_bytes.unwrap().abs_diff(64 << 20) < 1 << 20);
    assert!(!refused.footprint.unwrap().fits(64 << 20));
    assert_eq!(plugin.ask("tiny").start, Some(Start::Warm));
}

#[test]
fn a_model_is_locked_in_the_cache_while_in_memory_and_dated_at_each_use() {
    let sandbox = sandbox_with(&["a", "b"], Shape::TINY);
    let (_worker, mut plugin) = start_on_cpu(&sandbox);
    plugin.max_resident_models = 1;
    plugin.load("a");
    let folder = File::open(sandbox.path("cache/v1/test/a")).unwrap();
    assert!(folder.try_lock().is_err());

    folder.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    plugin.load("a");
    assert!(folder.metadata().unwrap().modified().unwrap() > SystemTime::UNIX_EPOCH);

    plugin.load("b");
    assert!(folder.try_lock().is_ok());
}
