//! `warmset-worker serve`: the process in a worker pod.
//!
//! ```text
//! device plugin ◀─▶ link ◀─▶ ledger ◀─▶ attempt ─▶ residency ─▶ models, shelf, engine
//!                (own threads)          (this thread)
//! ```

mod attempt;
mod failure;
mod ledger;
mod link;
mod residency;
mod shelf;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use warmset_core::{Failure, Reason, Report};
use warmset_engine::Device;
use warmset_wire::Environment;

use self::ledger::Ledger;
use self::residency::Residency;
use crate::models::ModelStore;

/// How long a worker that must exit waits to tell the plugin why.
const LAST_WORD_PATIENCE: Duration = Duration::from_secs(5);

/// Runs tasks until a signal ends the process. It returns only if the worker cannot go on.
pub fn serve() -> Result<()> {
    let environment = Environment::from_env()?;
    let _lock = environment
        .lock_device(|| tracing::info!("waiting for the device's last worker to exit"))?;
    let ledger = Arc::new(Ledger::default());
    let residency = open(&environment, &ledger);
    thread::spawn({
        let ledger = Arc::clone(&ledger);
        move || link::maintain(&environment.socket, &ledger)
    });

    let failure = match residency {
        Ok(mut residency) => loop {
            if let Some(task) = ledger.next_task(Duration::MAX)
                && let Err(failure) =
                    attempt::run(&task, &environment.device, &mut residency, &ledger)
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

fn open<'a>(environment: &Environment, ledger: &'a Ledger) -> Result<Residency<'a>, Failure> {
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
    Ok(Residency::new(device, store, ledger))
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
