//! `warmset-device-plugin serve`: starts the watches and the device monitor, and runs the slots.

use std::convert::Infallible;
use std::env;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use clap::builder::RangedU64ValueParser;
use futures::StreamExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, oneshot, watch};
use tokio::task::JoinSet;
use tracing::info;
use warmset_core::limits::MAX_MODELS_IN_MEMORY;
use warmset_crds::Holder;
use warmset_wire::Environment;

use crate::allocation::{Injection, ResidentIds, VISIBLE_DEVICES, WorkerResource};
use crate::api::{self, Client, Objects};
use crate::discovery::selection::{self, Selection};
use crate::discovery::{Inventory, Selector, monitor, skip_warnings};
use crate::health::{self, FaultRecord};
use crate::metrics::Metrics;
use crate::model_cache::{self, CacheManager, Disk};
use crate::pod_resources::Poller;
use crate::slot::{self, Shared};
use crate::state_dir::{Owner, StateDir, selinux};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The name of this node.
    #[arg(long, env = "NODE_NAME")]
    node: String,
    /// The name of the plugin's own pod.
    #[arg(long, env = "POD_NAME")]
    pod: String,
    /// Warmset's namespace.
    #[arg(long, env = "POD_NAMESPACE")]
    namespace: String,
    /// Which devices to offer.
    #[arg(long, value_enum, default_value_t = Source::Nvml)]
    source: Source,
    /// How many slots to offer when the source is cpu.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=256))]
    cpu_slots: u32,
    #[command(flatten)]
    selection: selection::Options,
    #[command(flatten)]
    injection: Injection,
    /// The most models that a worker keeps in its device's memory.
    #[arg(long, default_value_t = 4)]
    #[arg(value_parser = RangedU64ValueParser::<u32>::from(1..=MAX_MODELS_IN_MEMORY as u64))]
    max_resident_models: u32,
    /// The disk space for the model caches of all namespaces together.
    #[arg(long, default_value = "100Gi", value_parser = model_cache::parse_budget)]
    cache_budget: u64,
    /// The share of the caches' file system that is kept free, by evicting from them.
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u8).range(0..=90))]
    min_free_disk_percent: u8,
    /// kubelet's root folder.
    #[arg(long, default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// The folder for caches, sockets and slots. It must have the same path on the node.
    #[arg(long, default_value = "/var/lib/warmset")]
    state_dir: PathBuf,
    /// The security label to give that folder, such as `system_u:object_r:container_file_t:s0`.
    #[arg(long)]
    selinux_label: Option<String>,
    #[command(flatten)]
    health: health::Options,
    #[command(flatten)]
    endpoint: warmset_telemetry::Endpoint,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Source {
    /// The node's NVIDIA GPUs.
    Nvml,
    /// CPU slots.
    Cpu,
}

/// Runs until SIGTERM or SIGINT. Nothing needs flushing then: a worker keeps each report until it is
/// stored, and the runtime waits for any write of the fault record.
pub fn serve(options: Options) -> anyhow::Result<()> {
    let runtime = (tokio::runtime::Builder::new_current_thread().enable_all()).build()?;
    runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let (give_up, lost_gpus) = oneshot::channel();
        tokio::select! {
            result = run(options, give_up) => return result.map(|never| match never {}),
            Ok(error) = lost_gpus => return Err(error),
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
        info!("stopping; the workers keep running");
        Ok(())
    })
}

async fn run(
    options: Options,
    give_up: oneshot::Sender<anyhow::Error>,
) -> anyhow::Result<Infallible> {
    (options.selection).check(matches!(options.source, Source::Cpu))?;
    let injection = (options.injection).for_runtime(env::var(VISIBLE_DEVICES).ok().as_deref())?;
    let version = env!("CARGO_PKG_VERSION");
    info!(node = options.node, version, ?injection, "starting");
    let metrics = Arc::new(Metrics::new(options.node.clone(), options.cache_budget));
    options.endpoint.start(metrics.clone()).await?;
    let (user, group) = (Environment::USER_ID, Environment::USER_ID);
    let state_dir = StateDir::create(&options.state_dir, Owner { user, group })?;
    if let Some(label) = &options.selinux_label {
        selinux::label(&options.state_dir, label)?;
    }
    let ignored_xids = options.health.ignored_xids;
    let mut inventory = match options.source {
        Source::Nvml => monitor::start(state_dir.slot_record(), ignored_xids, give_up).await?,
        Source::Cpu => watch::channel(Inventory::cpu(options.cpu_slots)).1,
    };
    let kube = (kube::Client::try_default().await).context("cannot configure an API client")?;
    let client = Client::new(kube, options.node);

    let events = client.clone();
    let warn = move |warning| events.clone().warn_node("GpusSkipped", warning);
    tokio::spawn(skip_warnings(inventory.clone()).for_each(warn));

    let mut tasks = JoinSet::new();
    let found = inventory.borrow().clone();
    let uuids = found.cards().map(|(_, card)| card.uuid.as_str());
    let faults = FaultRecord::load(state_dir.fault_record(), uuids, health::boot_time());
    tasks.spawn(faults.keep_saved());
    let objects = Objects::watch(&client, &mut tasks).await?;
    let (poll_now, (usage, polls)) = (Arc::new(Notify::new()), watch::channel(None));
    if matches!(options.source, Source::Nvml) {
        let (namespace, pod) = (options.namespace.clone(), options.pod);
        let own_pod = Holder { namespace, pod };
        let (slices, offered) = (watch::Sender::default(), watch::Sender::new(found));
        let selector = Selector {
            client: client.clone(),
            selection: Selection::new(options.selection, options.namespace, objects.allocation()),
            poller: Poller::new(&options.kubelet_dir, own_pod, client.clone())?,
            poll_now: poll_now.clone(),
            slices: slices.subscribe(),
            found: std::mem::replace(&mut inventory, offered.subscribe()),
            offered,
            usage,
        };
        tasks.spawn(api::watch_slices(client.clone(), slices));
        tasks.spawn(selector.run());
        inventory.changed().await?;
    }
    let plugins_dir = options.kubelet_dir.join("device-plugins");
    let workers = WorkerResource {
        namespaces: client.clone(),
        inventory: inventory.clone(),
        usage: polls,
        poll_now: poll_now.clone(),
        state_dir: state_dir.clone(),
        injection: injection.clone(),
    };
    tasks.spawn(workers.serve(plugins_dir.clone()));
    let disk = Disk {
        state_dir: state_dir.clone(),
        budget_bytes: options.cache_budget,
        min_free_percent: options.min_free_disk_percent,
    };
    let (manager, cache) = CacheManager::start(disk, client.clone()).await;
    tasks.spawn(manager.run(api::watch_namespaces(&client)));
    metrics.mark_ready(cache.usage.clone());
    let node = Shared {
        client,
        objects,
        inventory,
        state_dir,
        injection,
        plugins_dir,
        poll_now,
        resident_ids: ResidentIds::default(),
        max_resident_models: options.max_resident_models,
        cache,
        faults,
        timeouts: options.health.timeouts,
        metrics,
    };
    slot::run(Arc::new(node), tasks).await
}
