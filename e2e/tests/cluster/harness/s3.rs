//! A real S3 server that pods can reach.

use std::fs::File;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::{env, io, thread};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::{Map, json};
use warmset_test_s3::{Keys, Server};

use super::environment::hub_address;
use super::tenant::Tenant;

/// Names the nodes' network namespace, unless it is this process's own.
const NETWORK_VARIABLE: &str = "WARMSET_TEST_NODE_NETWORK";

pub struct S3 {
    pub server: Server,
    /// Where pods find it: the nodes' gateway, which passes connections on to loopback.
    pub address: SocketAddr,
}

impl S3 {
    pub fn start() -> Self {
        let server = Server::start();
        let listener = thread::spawn(listen_on_gateway).join().unwrap();
        let (address, upstream) = (listener.local_addr().unwrap(), server.address());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                thread::spawn(move || relay(&client, upstream));
            }
        });
        Self { server, address }
    }

    /// Makes or replaces a Secret, for a job's `secretName`.
    pub fn grant(&self, tenant: &Tenant, secret: &str, keys: Keys) {
        let variables = keys.environment(&format!("http://{}", self.address));
        let data = variables.map(|(name, value)| (name.to_owned(), value.into()));
        tenant.submit(&json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": secret},
            "stringData": Map::from_iter(data),
        }));
    }
}

/// Leaves the calling thread in the nodes' network.
fn listen_on_gateway() -> TcpListener {
    let gateway = hub_address().ip();
    if let Some(network) = env::var_os(NETWORK_VARIABLE) {
        let network = File::open(network).unwrap();
        move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }
    TcpListener::bind((gateway, 0)).unwrap()
}

fn relay(client: &TcpStream, upstream: SocketAddr) -> io::Result<()> {
    let copy = |mut from: &TcpStream, mut to: &TcpStream| {
        to.set_nodelay(true).ok();
        io::copy(&mut from, &mut to).ok();
        to.shutdown(Shutdown::Write).ok();
    };
    let server = TcpStream::connect(upstream)?;
    thread::scope(|scope| {
        scope.spawn(|| copy(client, &server));
        copy(&server, client);
    });
    Ok(())
}
