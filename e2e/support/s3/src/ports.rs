//! The server's ports, which stay its own while it is stopped.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;

/// Below those that the kernel hands to connections, so that none takes a port during a restart.
const CANDIDATES: Range<u16> = 21_000..32_000;
const SERVICES: [&str; 4] = ["s3", "filer", "master", "volume"];
/// The guard, and two for each service.
const BLOCK: u16 = 9;

/// A block of ports. Other tests, in any process, pass it by because its first is taken.
pub struct Ports {
    first: u16,
    _guard: TcpListener,
}

impl Ports {
    pub fn reserve() -> Self {
        let listen = |port| TcpListener::bind(loopback(port)).ok();
        let free = CANDIDATES.step_by(BLOCK.into()).find_map(|first| {
            let guard = listen(first)?;
            let is_free = (first + 1..first + BLOCK).all(|port| listen(port).is_some());
            is_free.then_some(Self {
                first,
                _guard: guard,
            })
        });
        free.expect("a block of free ports")
    }

    pub fn s3(&self) -> SocketAddr {
        loopback(self.first + 1)
    }

    pub fn filer(&self) -> SocketAddr {
        loopback(self.first + 3)
    }

    /// Each service with its HTTP port and its gRPC port.
    pub fn services(&self) -> impl Iterator<Item = (&'static str, u16, u16)> + use<> {
        let ports = (self.first + 1..).step_by(2);
        (SERVICES.into_iter().zip(ports)).map(|(service, port)| (service, port, port + 1))
    }
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}
