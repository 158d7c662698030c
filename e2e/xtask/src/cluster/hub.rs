//! Runs the test hub where pods can reach it: on the gateway of the nodes' network.
//!
//! Only its listening socket is in that network. It fetches from the host's.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow};

use super::handle::Cluster;
use super::state::{local_models, state};
use crate::daemon::Daemon;
use crate::paths;
use crate::process::{Run, cmd};

pub const DAEMON: Daemon = Daemon("hub");

/// Starts the hub, at the address that it had before if any, and returns its URL.
pub fn restart(cluster: &Cluster) -> Result<String> {
    DAEMON.stop()?;
    let address = match fs::read_to_string(state("hub-address")) {
        Ok(recorded) => recorded.parse()?,
        Err(_) => SocketAddr::from((gateway(cluster)?, 0)),
    };
    let engine = cluster.engine;
    let listening = thread::spawn(move || {
        if let Some(engine) = engine {
            engine.enter_network()?;
        }
        TcpListener::bind(address).with_context(|| {
            format!("cannot listen on {address}: Docker Engine must run on this machine, as root")
        })
    });
    let listener = listening
        .join()
        .map_err(|_| anyhow!("a thread panicked"))??;
    let address = listener.local_addr()?.to_string();
    fs::write(state("hub-address"), &address)?;

    fs::create_dir_all(local_models())?;
    DAEMON.start(
        cmd!(
            paths::binary("warmset-test-hub"),
            "--models",
            local_models()
        )
        .arg("--cache")
        .arg(paths::work("hub-cache"))
        .stdin(OwnedFd::from(listener)),
    )?;
    Ok(format!("http://{address}"))
}

fn gateway(cluster: &Cluster) -> Result<Ipv4Addr> {
    let node = format!("{}-control-plane", cluster.provider.cluster_name());
    let gateway = cluster
        .command("docker")
        .args([
            "inspect",
            "--format={{.NetworkSettings.Networks.kind.Gateway}}",
            &node,
        ])
        .read()?;
    gateway.parse().context("the nodes have no IPv4 gateway")
}
