//! Stands between a worker and the S3 server, and holds chosen requests until the test is ready.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use crate::sandbox::eventually;

pub struct S3Proxy {
    address: SocketAddr,
    shared: Arc<(Mutex<State>, Condvar)>,
}

#[derive(Default)]
struct State {
    /// A method, and a part of a URL.
    held: Option<(&'static str, &'static str)>,
    has_held: bool,
    /// Counts the times that the held requests were dropped.
    drops: u32,
    /// A part of a request, and the status that such a request is refused with.
    refused: Vec<(&'static str, u16)>,
    refusals: usize,
}

impl S3Proxy {
    pub fn in_front_of(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self {
            address: listener.local_addr().unwrap(),
            shared: Arc::default(),
        };
        let shared = Arc::clone(&proxy.shared);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let shared = Arc::clone(&shared);
                thread::spawn(move || {
                    drop(relay(&client, server, &shared));
                    drop(client.shutdown(Shutdown::Both));
                });
            }
        });
        proxy
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn hold(&self, method: &'static str, url_part: &'static str) {
        let mut state = self.shared.0.lock().unwrap();
        (state.held, state.has_held) = (Some((method, url_part)), false);
    }

    #[track_caller]
    pub fn wait_for_request(&self) {
        eventually(|| self.shared.0.lock().unwrap().has_held.then_some(()));
    }

    pub fn release(&self) {
        self.shared.0.lock().unwrap().held = None;
        self.shared.1.notify_all();
    }

    /// From now on, answers each request that has one of these parts with its status, as a server
    /// does that lacks a feature.
    pub fn refuse(&self, parts: &[(&'static str, u16)]) {
        let mut state = self.shared.0.lock().unwrap();
        (state.refused, state.refusals) = (parts.to_vec(), 0);
    }

    /// How many requests have been refused since [`Self::refuse`].
    pub fn refusals(&self) -> usize {
        self.shared.0.lock().unwrap().refusals
    }

    /// Stops holding requests, but those that were held never arrive.
    pub fn drop_requests(&self) {
        self.shared.0.lock().unwrap().drops += 1;
        self.release();
    }
}

fn relay(
    mut client: &TcpStream,
    server: SocketAddr,
    (state, released): &(Mutex<State>, Condvar),
) -> io::Result<()> {
    let mut server = TcpStream::connect(server)?;
    let (mut replies, mut to_client) = (server.try_clone()?, client.try_clone()?);
    thread::spawn(move || {
        drop(io::copy(&mut replies, &mut to_client));
        drop(to_client.shutdown(Shutdown::Both));
    });
    let mut block = vec![0; 1 << 16];
    // A client sends a request only after the last reply, so a request begins a block.
    while let count @ 1.. = client.read(&mut block)? {
        let first_line = block[..count].split(|&byte| byte == b'\r').next();
        let first_line = String::from_utf8_lossy(first_line.unwrap_or_default());
        let is_held = |state: &mut State| {
            let is_chosen =
                |(method, part)| first_line.starts_with(method) && first_line.contains(part);
            let is_held = state.held.is_some_and(is_chosen);
            state.has_held |= is_held;
            is_held
        };
        let mut state = state.lock().unwrap();
        let text = String::from_utf8_lossy(&block[..count]);
        if let Some(&(_, status)) = state.refused.iter().find(|(part, _)| text.contains(part)) {
            state.refusals += 1;
            drop(state);
            let headers = "Connection: close\r\nContent-Length: 0";
            write!(client, "HTTP/1.1 {status} \r\n{headers}\r\n\r\n")?;
            // Hanging up on a body that is still coming would lose the reply.
            io::copy(&mut client, &mut io::sink())?;
            break;
        }
        let drops = state.drops;
        if released
            .wait_while(state, |state| state.drops == drops && is_held(state))
            .unwrap()
            .drops
            != drops
        {
            break;
        }
        server.write_all(&block[..count])?;
    }
    server.shutdown(Shutdown::Both)
}
