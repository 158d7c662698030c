//! Brings the API server out of the private engine's network, to the same port on the host's
//! loopback. So the kubeconfig works in any process, and that process keeps its own network.

use std::io;
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::thread;

use anyhow::{Context, Result};

use crate::daemon::Daemon;
use crate::offline::engine::Engine;
use crate::paths;
use crate::process::cmd;

pub(super) const DAEMON: Daemon = Daemon("forwarder");

/// Starts the forwarder on a free port, and returns that port.
pub(super) fn start() -> Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = listener.local_addr()?.port();
    DAEMON.start(cmd!(paths::own_program(), "forward").stdin(OwnedFd::from(listener)))?;
    Ok(port)
}

/// What the forwarder does, with its listening socket as standard input.
pub fn serve() -> Result<()> {
    let listener = TcpListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    let address = listener.local_addr()?;
    Engine::find()
        .context("there is no engine")?
        .enter_network()?;
    for client in listener.incoming().flatten() {
        thread::spawn(move || -> io::Result<()> {
            let server = TcpStream::connect(address)?;
            thread::scope(|scope| {
                scope.spawn(|| copy(&client, &server));
                copy(&server, &client)
            })
        });
    }
    Ok(())
}

fn copy(mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
    to.set_nodelay(true)?;
    let copied = io::copy(&mut from, &mut to);
    to.shutdown(Shutdown::Write)?;
    copied.map(drop)
}
