use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use warmset_test_hub::Hub;

/// A model hub for tests: serves local folders, and relays the rest from a real hub.
#[derive(Parser)]
struct Arguments {
    /// Holds the local repositories, as ORG/NAME/
    #[arg(long, value_name = "DIR")]
    models: PathBuf,
    /// Keeps what is relayed
    #[arg(long, value_name = "DIR")]
    cache: PathBuf,
    /// The hub to relay from
    #[arg(long, value_name = "URL", default_value = "https://huggingface.co")]
    upstream: String,
    /// Where to listen. By default standard input is a listening socket, which may have been
    /// opened in another network namespace
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let listener = match arguments.listen {
        Some(address) => {
            TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?
        }
        None => TcpListener::from(io::stdin().as_fd().try_clone_to_owned()?),
    };
    let address = listener
        .local_addr()
        .context("standard input is not a socket: pass --listen")?;
    eprintln!("listening on http://{address}");
    Hub::new(arguments.models)
        .relay(&arguments.upstream, arguments.cache)?
        .serve(&listener);
    Ok(())
}
