//! `warmset-worker serve`: the process in a worker pod.
//!
//! ```text
//! device plugin ◀─▶ link ◀─▶ ledger ◀─▶ runner, ranges ─▶ host ─┬─ residency ─▶ models, shelf, engine
//!                (own threads)         (this thread)            └─ outside ───▶ models, runtime
//!                                           ├─▶ batch ─▶ storage
//!                                           └─▶ feed ─▶ `kubectl warmset`
//! ```

mod attempt;
mod discard;
mod failure;
mod feed;
mod host;
mod ledger;
mod link;
mod outside;
mod pins;
mod ranges;
mod residency;
mod resident;
mod runner;
mod shelf;
mod stuck;

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::low_level;
use warmset_core::{Failure, Reason, Report};
use warmset_engine::{Device, DeviceError};
use warmset_hub::ModelStore;
use warmset_storage::Storage;
use warmset_wire::Environment;

use self::feed::Feed;
use self::host::Host;
use self::ledger::Ledger;
use self::outside::Outside;
use self::residency::Residency;
use self::runner::Runner;
use self::stuck::StuckWork;

/// How long a worker that must exit waits to tell the plugin why.
const LAST_WORD_PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Options {
    /// Run each task on its runtime's server, which this image has, and not on the built-in engine
    #[arg(long)]
    runtime: bool,
}

/// Runs tasks until a signal ends the process. It returns only if the worker cannot go on.
pub fn serve(options: &Options) -> Result<()> {
    let ledger: &'static Ledger = Box::leak(Box::default());
    save_and_exit_on_signals(ledger)?;
    let environment = Environment::from_env()?;
    let _lock = environment
        .lock_device(|| tracing::info!("waiting for the device's last worker to exit"))?;
    // First, since a wedged GPU hangs whoever opens it, and the plugin must see that.
    thread::spawn({
        let socket = environment.socket.clone();
        move || link::maintain(&socket, ledger)
    });

    let store = ModelStore::from_env(environment.cache_dir.clone())
        .map_err(|error| Failure::new(Reason::HubUnavailable, format!("{error:#}")));
    let stuck = StuckWork::default();
    let ended = store.and_then(|store| {
        Ok(if options.runtime {
            run_tasks(
                Outside::open(&environment.device, store, ledger)?,
                &environment,
                ledger,
                stuck,
            )
        } else {
            let device = open_device(&environment, ledger)?;
            // A runtime's requests are in another process, and stop with their connections.
            stuck.clone().exit_when_found(ledger);
            run_tasks(
                Residency::new(device, store, ledger),
                &environment,
                ledger,
                stuck,
            )
        })
    });
    let failure = ended.unwrap_or_else(|failure| {
        // The job that this worker was started for is where its user will look for the cause.
        if let Some(task) = ledger.next_task(LAST_WORD_PATIENCE) {
            ledger.report(&task.id, Report::failed(failure.clone()));
        }
        failure
    });
    ledger.drain(LAST_WORD_PATIENCE);
    Err(failure.into())
}

/// Exits at once unless a range has answers to save. All else changes only by renames.
fn save_and_exit_on_signals(ledger: &'static Ledger) -> io::Result<()> {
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

fn run_tasks(
    host: impl Host,
    environment: &Environment,
    ledger: &'static Ledger,
    stuck: StuckWork,
) -> Failure {
    let mut runner = Runner {
        device: environment.device.clone(),
        host,
        ledger,
        stuck,
        feed: Feed::start(),
        storage: Storage::from_env(),
        cache_dir: environment.cache_dir.clone(),
    };
    runner.run_tasks()
}

fn open_device(environment: &Environment, ledger: &Ledger) -> Result<Device, Failure> {
    let device = match &environment.device {
        warmset_wire::Device::Cpu => Device::cpu(warmset_engine::default_threads()),
        warmset_wire::Device::Gpu { uuid } => {
            let _on_device = ledger.on_device();
            open_gpu(uuid).map_err(|error| cannot_open(uuid, &error))?
        }
    };
    tracing::info!("using {device}");
    Ok(device)
}

/// A container may be shown other GPUs too, so its own is found by UUID and never by position.
fn open_gpu(uuid: &str) -> Result<Device, DeviceError> {
    let visible = Device::cuda_uuids()?;
    let is_ours = |other: &String| other.eq_ignore_ascii_case(uuid);
    let ordinal = visible.iter().position(is_ours).ok_or_else(|| {
        let visible = visible.join(", ");
        DeviceError::NoDriver(format!("it is not among the container's GPUs [{visible}]"))
    })?;
    Device::cuda(ordinal)
}

/// Only the last of these counts against the GPU.
fn cannot_open(uuid: &str, error: &DeviceError) -> Failure {
    let (reason, why) = match error {
        DeviceError::NoDriver(_) => (
            Reason::WorkerNotStarted,
            format!("{error}; check the chart's devices.injection and devices.runtimeClassName"),
        ),
        DeviceError::OutOfMemory { detail, .. } => (
            Reason::InsufficientGpuMemory,
            format!("{detail}; stop the other processes that fill it"),
        ),
        _ => (Reason::CudaContextLost, error.to_string()),
    };
    Failure::new(reason, format!("cannot use {uuid}: {why}"))
}
