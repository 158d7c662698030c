//! `warmset-worker serve`: the process in a worker pod.
//!
//! ```text
//! device plugin ◀─▶ link ◀─▶ ledger ◀─▶ runner ─▶ prompts, ranges ─▶ residency ─▶ models, shelf, engine
//!                (own threads)      (this thread)       └─▶ batch ─▶ storage
//! ```

mod attempt;
mod failure;
mod ledger;
mod link;
mod prompts;
mod ranges;
mod residency;
mod runner;
mod shelf;

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::low_level;
use warmset_core::{Failure, Reason, Report};
use warmset_engine::Device;
use warmset_wire::Environment;

use self::ledger::Ledger;
use self::residency::Residency;
use self::runner::Runner;
use crate::models::ModelStore;
use crate::storage::Storage;

/// How long a worker that must exit waits to tell the plugin why.
const LAST_WORD_PATIENCE: Duration = Duration::from_secs(5);

/// Runs tasks until a signal ends the process. It returns only if the worker cannot go on.
pub fn serve() -> Result<()> {
    let ledger = Arc::new(Ledger::default());
    save_and_exit_on_signals(Arc::clone(&ledger))?;
    let environment = Environment::from_env()?;
    let _lock = environment
        .lock_device(|| tracing::info!("waiting for the device's last worker to exit"))?;
    let runner = open(&environment, &ledger);
    thread::spawn({
        let ledger = Arc::clone(&ledger);
        move || link::maintain(&environment.socket, &ledger)
    });

    let failure = match runner {
        Ok(mut runner) => loop {
            if let Some(task) = ledger.next_task(Duration::MAX)
                && let Err(failure) = runner.run(task)
            {
                break failure;
            }
        },
        Err(failure) => {
            // The job that this worker was started for is where its user will look for the cause.
            if let Some(task) = ledger.next_task(LAST_WORD_PATIENCE) {
                ledger.report(&task.id, Report::failed(failure.clone()));
            }
            failure
        }
    };
    ledger.drain(LAST_WORD_PATIENCE);
    Err(failure.into())
}

/// Exits at once unless a range has answers to save. All else changes only by renames.
fn save_and_exit_on_signals(ledger: Arc<Ledger>) -> io::Result<()> {
    let (mut signals, notifier) = UnixStream::pair()?;
    for signal in [SIGINT, SIGTERM] {
        low_level::pipe::register(signal, notifier.try_clone()?)?;
    }
    thread::spawn(move || {
        if signals.read_exact(&mut [0]).is_ok() {
            // One range may be running, and the next begun.
            ledger.close(2 * ranges::LAST_COMMIT_PATIENCE);
            low_level::exit(0);
        }
    });
    Ok(())
}

fn open<'a>(environment: &Environment, ledger: &'a Ledger) -> Result<Runner<'a>, Failure> {
    let because = |reason| move |error: anyhow::Error| Failure::new(reason, format!("{error:#}"));
    let store = ModelStore::from_env(environment.cache_dir.clone())
        .map_err(because(Reason::HubUnavailable))?;
    let device = match &environment.device {
        warmset_wire::Device::Cpu => Device::cpu(warmset_engine::default_threads()),
        warmset_wire::Device::Gpu { uuid } => open_gpu(uuid)
            .with_context(|| format!("cannot use {uuid}"))
            .map_err(because(Reason::CudaContextLost))?,
    };
    tracing::info!("using {device}");
    Ok(Runner {
        device: environment.device.clone(),
        residency: Residency::new(device, store, ledger),
        ledger,
        storage: Storage::from_env(),
        cache_dir: environment.cache_dir.clone(),
    })
}

/// A container may be shown other GPUs too, so its own is found by UUID and never by position.
fn open_gpu(uuid: &str) -> Result<Device> {
    const MEND: &str = "check the chart's devices.injection and devices.runtimeClassName";
    let visible = Device::cuda_uuids().map_err(|error| anyhow::anyhow!("{error}; {MEND}"))?;
    let ordinal = (visible
        .iter()
        .position(|other| other.eq_ignore_ascii_case(uuid)))
    .with_context(|| {
        format!(
            "it is not among the container's GPUs [{}]; {MEND}",
            visible.join(", ")
        )
    })?;
    Ok(Device::cuda(ordinal)?)
}
