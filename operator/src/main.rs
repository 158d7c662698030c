mod election;

use std::io::IsTerminal;

use anyhow::Context;
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;
use warmset_operator::{SettingsSource, WorkerTemplate};

use election::Election;

/// Turns inference jobs into tasks, leases and worker pods.
#[derive(Parser)]
#[command(version)]
struct Args {
    #[command(flatten)]
    worker: WorkerTemplate,
    #[command(flatten)]
    settings: SettingsSource,
    #[command(flatten)]
    election: Election,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| "info".into()))
        .with_ansi(std::io::stderr().is_terminal())
        .with_writer(std::io::stderr)
        .init();

    let client = kube::Client::try_default().await;
    let client = client.context("no cluster found: run in a pod, or set KUBECONFIG")?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "starting");
    let mut terminate = signal(SignalKind::terminate())?;
    // Every write is safe to cut off, so there is nothing to wind down.
    let stop = async { terminate.recv().await.unwrap_or_default() };
    let work = async || {
        warmset_operator::run(client.clone(), args.worker.clone(), args.settings.clone()).await;
    };
    args.election.lead(client.clone(), work, stop).await;
    Ok(())
}
