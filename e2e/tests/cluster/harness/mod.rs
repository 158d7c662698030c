//! Plays the scenarios, and gives them their means.

mod install;
mod job;
mod node;
mod shell;
mod tenant;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

pub use install::{Component, Devices};
pub use job::{Job, manifest};
pub use node::{Node, close_all_gpus_but, emulated_gpus};
pub use shell::{Kubectl, assert_mentions, eventually, text};
pub use tenant::Tenant;

/// `cargo xtask` sets this along with `KUBECONFIG`. The suite breaks nodes on purpose, so without
/// it the suite keeps off whichever cluster kubectl would reach.
const MODELS_VARIABLE: &str = "WARMSET_TEST_HUB_MODELS";

const HOW_TO_RUN: &str = "The cluster suite needs its kind cluster. Run `cargo xtask test`, \
    or `cargo xtask up` and then `cargo xtask exec -- cargo test --workspace --test cluster`.";

pub struct Scenario {
    pub name: &'static str,
    pub devices: Devices,
    pub play: fn(&Tenant),
}

pub fn run(scenarios: Vec<Scenario>) -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads = Some(1);
    let has_cluster = env::var_os(MODELS_VARIABLE).is_some();
    let must_run = has_cluster || env::var("CI").is_ok_and(|ci| ci == "true");
    if !has_cluster {
        eprintln!("\n{HOW_TO_RUN}");
    }

    let trials = scenarios.into_iter().map(|scenario| {
        let play = move || {
            if !has_cluster {
                return Err(HOW_TO_RUN.into());
            }
            let tenant = Tenant::create();
            scenario.devices.install();
            (scenario.play)(&tenant);
            Ok(())
        };
        Trial::test(scenario.name, play).with_ignored_flag(!must_run)
    });
    let conclusion = libtest_mimic::run(&arguments, trials.collect());
    if has_cluster && conclusion.num_passed + conclusion.num_failed > 0 {
        Devices::CpuSlots.install();
    }
    conclusion.exit_code()
}

/// The folder whose `ORG/NAME` subfolders the test hub serves.
fn hub_models() -> PathBuf {
    env::var_os(MODELS_VARIABLE).expect(HOW_TO_RUN).into()
}

/// A file of this repository.
pub fn repository_file(path: &str) -> String {
    format!("{}/../{path}", env!("CARGO_MANIFEST_DIR"))
}

/// Mends what a scenario broke on purpose, when dropped, however the scenario ends.
#[must_use = "dropping it ends the fault"]
pub struct Fault(Option<Box<dyn FnOnce()>>);

impl Fault {
    pub fn until_dropped(mend: impl FnOnce() + 'static) -> Self {
        Self(Some(Box::new(mend)))
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        if let Some(mend) = self.0.take() {
            mend();
        }
    }
}
