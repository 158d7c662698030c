//! Accepts connections, and lets a test watch and disturb them.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use crate::faults::Fault;
use crate::http::Request;
use crate::routes::Hub;

impl Hub {
    /// Serves on `listener` for as long as the process lives.
    pub fn serve(self, listener: &TcpListener) {
        accept(&Shared::new(self), listener);
    }

    /// Serves on loopback until the result is dropped. Large files come from a second port, which
    /// to a client is another origin, as the real hub's CDN is.
    pub fn spawn(mut self) -> io::Result<RunningHub> {
        let bind = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
        let (api, cdn) = (bind()?, bind()?);
        self.cdn_origin = format!("http://{}", cdn.local_addr()?);
        let endpoint = format!("http://{}", api.local_addr()?);
        let shared = Shared::new(self);
        let mut acceptors = Vec::new();
        for listener in [api, cdn] {
            let (address, shared) = (listener.local_addr()?, Arc::clone(&shared));
            acceptors.push((address, thread::spawn(move || accept(&shared, &listener))));
        }
        Ok(RunningHub {
            endpoint,
            shared,
            acceptors,
        })
    }
}

/// A hub on loopback.
pub struct RunningHub {
    endpoint: String,
    shared: Arc<Shared>,
    acceptors: Vec<(SocketAddr, JoinHandle<()>)>,
}

impl RunningHub {
    /// The value for `HF_ENDPOINT`.
    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    /// Spoils the next `times` replies to paths that contain `pattern`. Faults for one path strike
    /// in the order given. Weights are served under `/cdn/`.
    pub fn inject(&self, pattern: &str, fault: Fault, times: usize) {
        self.add_fault(pattern, false, fault, times);
    }

    /// Likewise for requests that name their last byte, as for a header or any range of a download but
    /// the last. `inject` spares those.
    pub fn inject_in_parts(&self, pattern: &str, fault: Fault, times: usize) {
        self.add_fault(pattern, true, fault, times);
    }

    fn add_fault(&self, pattern: &str, in_parts: bool, fault: Fault, times: usize) {
        self.shared.script().faults.push(Injected {
            pattern: pattern.to_owned(),
            in_parts,
            fault,
            times,
        });
    }

    /// Every request so far, oldest first.
    pub fn requests(&self) -> Vec<Request> {
        self.shared.script().requests.clone()
    }
}

impl Drop for RunningHub {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::SeqCst);
        for (address, acceptor) in self.acceptors.drain(..) {
            // Only a connection wakes a thread that is blocked in `accept`.
            if TcpStream::connect(address).is_ok() {
                let _ = acceptor.join();
            }
        }
    }
}

struct Shared {
    hub: Hub,
    script: Mutex<Script>,
    stopping: AtomicBool,
}

#[derive(Default)]
struct Script {
    faults: Vec<Injected>,
    requests: Vec<Request>,
}

struct Injected {
    pattern: String,
    in_parts: bool,
    fault: Fault,
    times: usize,
}

impl Shared {
    fn new(hub: Hub) -> Arc<Self> {
        Arc::new(Self {
            hub,
            script: Mutex::default(),
            stopping: AtomicBool::new(false),
        })
    }

    fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn converse(&self, client: &TcpStream) -> io::Result<()> {
        let request = Request::read(client)?;
        let fault = self.script().admit(&request);
        let answer = |request: &Request| self.hub.answer(request);
        match fault {
            Some(fault) => fault.apply(&request, client.try_clone()?, answer),
            None if request.is_head => answer(&request).map_body(|_| io::empty()),
            None => answer(&request),
        }
        .write(client)
    }
}

impl Script {
    fn admit(&mut self, request: &Request) -> Option<Fault> {
        self.requests.push(request.clone());
        let mut faults = self.faults.iter_mut();
        let due = faults.find(|due| {
            due.times > 0
                && due.in_parts == request.last_byte.is_some()
                && request.path.contains(&due.pattern)
        })?;
        due.times -= 1;
        Some(due.fault)
    }
}

fn accept(shared: &Arc<Shared>, listener: &TcpListener) {
    for client in listener.incoming().flatten() {
        if shared.stopping.load(Ordering::SeqCst) {
            return;
        }
        let shared = Arc::clone(shared);
        // A client that hangs up early is no concern of the hub's.
        thread::spawn(move || shared.converse(&client).ok());
    }
}
