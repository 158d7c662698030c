//! Plays the scenarios, and gives them their means.

mod api;
mod claim;
mod gpu;
mod install;
mod job;
mod node;
mod package;
mod partition;
mod prometheus;
mod s3;
mod shell;
mod tenant;
mod user;

use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Once;
use std::{env, thread};

use libtest_mimic::{Arguments, Trial};

pub use claim::Claim;
pub use gpu::Gpu;
pub use install::{Component, Devices, hub_address, override_values, render_chart};
pub use job::{Job, manifest};
pub use node::{Node, close_all_gpus_but, emulated_gpus};
pub use package::Package;
pub use prometheus::Prometheus;
pub use s3::S3;
pub use shell::{Kubectl, assert_mentions, eventually, run as run_program, text};
pub use tenant::Tenant;
pub use user::User;

/// `cargo xtask` sets this along with `KUBECONFIG`. The suite breaks nodes on purpose, so without
/// it the suite keeps off whichever cluster kubectl would reach.
const MODELS_VARIABLE: &str = "WARMSET_TEST_HUB_MODELS";

const HOW_TO_RUN: &str = "The cluster suite needs its kind cluster. Run `cargo xtask test`, \
    or `cargo xtask up` and then `cargo xtask exec -- cargo test --workspace --test cluster`.";

static CLEARED: Once = Once::new();

pub struct Scenario {
    pub name: &'static str,
    pub devices: Devices,
    pub play: fn(&Tenant),
}

pub fn run(scenarios: Vec<Scenario>) -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads = Some(1);
    let has_cluster = env::var_os(MODELS_VARIABLE).is_some();
    let is_ci = env::var("CI").is_ok_and(|ci| ci == "true");
    let must_run = has_cluster || is_ci;
    if !has_cluster {
        eprintln!("\n{HOW_TO_RUN}");
    }

    let trials = scenarios.into_iter().map(|scenario| {
        let play = move || {
            if !has_cluster {
                return Err(HOW_TO_RUN.into());
            }
            CLEARED.call_once(clear_cluster);
            let tenant = Tenant::create();
            scenario.devices.install();
            (scenario.play)(&tenant);
            Ok(())
        };
        Trial::test(scenario.name, play).with_ignored_flag(!must_run)
    });
    let conclusion = libtest_mimic::run(&arguments, trials.collect());
    // The cluster may be a kept one, except in CI.
    if CLEARED.is_completed() && !is_ci {
        Devices::CpuSlots.install();
    }
    conclusion.exit_code()
}

/// Frees every GPU of a kept cluster, and fixes what an interrupted run of the suite left broken.
fn clear_cluster() {
    let system = Kubectl::system();
    for node in Node::all() {
        node.start();
        system.run(&["uncordon", &node.name]);
    }
    let ours = format!("--selector={}", tenant::LABEL);
    system.run(&["delete", "namespaces", &ours]);
    // With a namespace as well, kubectl would refuse to delete a pod of any other.
    let workers = ["pods", "--all-namespaces", Component::Worker.selector()];
    shell::run("kubectl", &[&["delete"], &workers[..]].concat());
    node::set_unschedulable(&node::gpu_names(), false);
    for node in Node::all() {
        node.reconnect_hub();
        node.end_partition();
        node.set_nvidia_gpus(None);
    }
}

/// The folder whose `ORG/NAME` subfolders the test hub serves.
fn hub_models() -> PathBuf {
    env::var_os(MODELS_VARIABLE).expect(HOW_TO_RUN).into()
}

/// A file of this repository.
pub fn repository_file(path: &str) -> String {
    format!("{}/../{path}", env!("CARGO_MANIFEST_DIR"))
}

/// Fixes what a scenario broke on purpose, when dropped, however the scenario ends.
#[must_use = "dropping it ends the fault"]
pub struct Fault(Option<Box<dyn FnOnce()>>);

impl Fault {
    pub fn until_dropped(fix: impl FnOnce() + 'static) -> Self {
        Self(Some(Box::new(fix)))
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        if let Some(fix) = self.0.take() {
            // A second panic would end the whole suite, and hide the first.
            if thread::panicking() {
                panic::catch_unwind(AssertUnwindSafe(fix)).ok();
            } else {
                fix();
            }
        }
    }
}
