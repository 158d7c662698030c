//! Answers `GET /metrics`, `/healthz` and `/readyz`.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::task::{self, JoinHandle};
use tokio::time::timeout;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// A further connection closes the oldest. If it had to wait, idle clients could fail the liveness probe.
const MAX_CONNECTIONS: usize = 16;
/// A connection carries one request, and is closed after this long.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

/// A program that has metrics and a readiness check.
pub trait Monitored: Send + Sync + 'static {
    /// A finished [`Page`](crate::Page).
    fn metrics(&self) -> String;

    /// Whether it has started well. Until then, an upgrade replaces no more pods.
    fn is_ready(&self) -> bool;
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Endpoint {
    /// Serve /metrics, /healthz and /readyz on this port. With 0, serve nothing.
    #[arg(long = "metrics-port", default_value_t = 0)]
    port: u16,
}

impl Endpoint {
    /// Serves in the background. Call it on the single-threaded runtime that does the program's
    /// work: a loop that blocks or spins there then leaves `/healthz` unanswered.
    pub async fn start(self, program: Arc<impl Monitored>) -> io::Result<()> {
        let Self { port } = self;
        if port != 0 {
            // Both families of address, or IPv4 alone where the kernel has no IPv6.
            let any: [IpAddr; 2] = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
            let listener = TcpListener::bind(&any.map(|ip| SocketAddr::new(ip, port))[..]).await;
            let listener = listener.map_err(|error| {
                let fix = "choose another with --metrics-port";
                io::Error::other(format!("cannot listen on port {port}: {error}; {fix}"))
            })?;
            tokio::spawn(serve(listener, routes(program)));
        }
        Ok(())
    }
}

fn routes(program: Arc<impl Monitored>) -> Router {
    let scraped = program.clone();
    let metrics = async move || ([(header::CONTENT_TYPE, OPEN_METRICS)], scraped.metrics());
    let not_ready = (StatusCode::SERVICE_UNAVAILABLE, "starting: see the log\n");
    let ready = async move || program.is_ready().then_some("ok\n").ok_or(not_ready);
    Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
}

/// `axum::serve` limits neither the number of connections nor their lifetime, and any pod can reach
/// this port.
async fn serve(mut listener: TcpListener, routes: Router) {
    let mut connections = VecDeque::<JoinHandle<_>>::new();
    loop {
        let (stream, _) = Listener::accept(&mut listener).await;
        connections.retain(|connection| !connection.is_finished());
        if connections.len() == MAX_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
        }
        let service = TowerToHyperService::new(routes.clone());
        let connection = (http1::Builder::new().keep_alive(false))
            .serve_connection(TokioIo::new(stream), service);
        connections.push_back(tokio::spawn(timeout(CONNECTION_TIMEOUT, connection)));
        // This lets the connection be answered before a burst of others can push it out.
        task::yield_now().await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;

    use super::*;
    use crate::Page;

    impl Monitored for AtomicBool {
        fn metrics(&self) -> String {
            Page::new("test").finish(None)
        }

        fn is_ready(&self) -> bool {
            self.load(Ordering::Relaxed)
        }
    }

    async fn start(is_ready: Arc<AtomicBool>) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve(listener, routes(is_ready)));
        address
    }

    async fn finish(mut stream: TcpStream, line: &str) -> String {
        let request = format!("{line} HTTP/1.1\r\nhost: warmset\r\n\r\n");
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await.unwrap();
        reply
    }

    async fn ask(address: SocketAddr, line: &str) -> String {
        finish(TcpStream::connect(address).await.unwrap(), line).await
    }

    #[tokio::test]
    async fn a_program_is_live_and_can_be_scraped_before_it_is_ready() {
        let is_ready = Arc::new(AtomicBool::new(false));
        let address = start(is_ready.clone()).await;
        let status = async |line| ask(address, line).await["HTTP/1.1 ".len()..][..3].to_owned();
        assert_eq!(status("nonsense").await, "400");
        assert_eq!(status("POST /metrics").await, "405");
        assert_eq!(status("GET /other").await, "404");
        assert_eq!(status("GET /healthz").await, "200");
        assert_eq!(status("GET /readyz").await, "503");
        let page = ask(address, "GET /metrics").await;
        assert!(page.contains(OPEN_METRICS) && page.ends_with("} 1\n# EOF\n"));
        is_ready.store(true, Ordering::Relaxed);
        assert_eq!(status("GET /readyz").await, "200");
    }

    #[tokio::test]
    async fn silent_clients_make_way_for_a_probe() {
        let address = start(Arc::default()).await;
        let mut silent = Vec::new();
        for _ in 0..MAX_CONNECTIONS {
            silent.push(TcpStream::connect(address).await.unwrap());
        }
        assert!(ask(address, "GET /healthz").await.ends_with("ok\n"));
        assert_eq!(silent[0].read(&mut [0]).await.unwrap(), 0);
        // Had the probe waited for their time to run out, this one would be closed too.
        let newest = silent.pop().unwrap();
        assert!(finish(newest, "GET /healthz").await.ends_with("ok\n"));
    }
}
