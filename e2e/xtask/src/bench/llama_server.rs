//! llama-server on loopback, and as much of HTTP as it takes to ask it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::interrupt;
use crate::process::tail;

const POLL: Duration = Duration::from_millis(2);

/// Dropping it ends the process.
pub(super) struct LlamaServer {
    process: Child,
    address: SocketAddr,
}

impl LlamaServer {
    /// Returns as soon as it has loaded its model.
    pub(super) fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let process = command
            .args(["--host", "127.0.0.1", "--port", &address.port().to_string()])
            .args(["--offline", "--no-ui"])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(log)?)
            .spawn()?;
        let mut server = Self { process, address };
        while !server
            .exchange("GET /health", "")
            .is_ok_and(|(is_ok, _)| is_ok)
        {
            interrupt::check()?;
            if let Some(status) = server.process.try_wait()? {
                let stderr = tail(&fs::read_to_string(log)?);
                bail!("llama-server ended with {status}\n{stderr}");
            }
            thread::sleep(POLL);
        }
        Ok(server)
    }

    pub(super) fn id(&self) -> u32 {
        self.process.id()
    }

    /// Posts every chat request, `clients` at a time. The replies are in any order.
    pub(super) fn answer(&self, requests: &[Value], clients: usize) -> Result<Vec<Value>> {
        let queue = Mutex::new(requests.iter());
        let next = || queue.lock().ok()?.next();
        let client = || -> Result<Vec<_>> {
            let requests = std::iter::from_fn(next);
            requests.map(|request| self.chat(request)).collect()
        };
        thread::scope(|scope| {
            let clients: Vec<_> = (0..clients).map(|_| scope.spawn(client)).collect();
            let mut replies = Vec::new();
            for client in clients {
                replies.extend(client.join().ok().context("a client panicked")??);
            }
            Ok(replies)
        })
    }

    fn chat(&self, request: &Value) -> Result<Value> {
        interrupt::check()?;
        let (is_ok, body) = self.exchange("POST /v1/chat/completions", &request.to_string())?;
        ensure!(is_ok, "llama-server refused a request: {body}");
        Ok(serde_json::from_str(&body)?)
    }

    /// Whether the status is 200, and the body.
    fn exchange(&self, method_and_path: &str, body: &str) -> io::Result<(bool, String)> {
        let request = format!(
            "{method_and_path} HTTP/1.1\r\nHost: {}\r\nConnection: close\r\n\
             Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            self.address,
            body.len()
        );
        let mut stream = TcpStream::connect(self.address)?;
        stream.write_all(request.as_bytes())?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply)?;
        let (head, body) = reply.split_once("\r\n\r\n").unwrap_or_default();
        Ok((head.starts_with("HTTP/1.1 200"), body.to_owned()))
    }
}

impl Drop for LlamaServer {
    fn drop(&mut self) {
        // It fails only if the process has ended already.
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}
