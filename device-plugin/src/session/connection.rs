//! A worker's connection: the handshake, and the limits on what the worker sends.
//!
//! A worker runs a tenant's model, so nothing that it sends is trusted. It gets one connection at a
//! time, and the size and the rate of its messages are bounded.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{info, warn};
use warmset_wire::{self as wire, OLDEST_PROTOCOL, PROTOCOL, ToPlugin, ToWorker};

/// How long a worker may take to say `Hello`, or to read a message.
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HELD_TASKS: usize = 1024;
const MAX_MESSAGES_PER_SECOND: usize = 1000;
const MAX_BYTES_PER_SECOND: usize = 8 * wire::MAX_MESSAGE_BYTES;

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "the large one is the common one")]
pub enum Event {
    /// Messages on this channel go to this connection only. The worker's `Hello` is the next event.
    Connected(mpsc::UnboundedSender<ToWorker>),
    Received(ToPlugin),
    Disconnected,
}

/// Accepts one connection after another.
pub async fn serve(listener: UnixListener, events: mpsc::Sender<Event>) -> Infallible {
    loop {
        let Err(error) = match listener.accept().await {
            Ok((stream, _)) => handle(stream, &events).await,
            Err(error) => Err(error.into()),
        };
        if matches!(error.downcast_ref(), Some(wire::Error::Closed)) {
            info!("the worker disconnected");
        } else {
            warn!("closed the worker's connection: {error:#}");
        }
        // It fails only when the socket is being closed.
        let _ = events.send(Event::Disconnected).await;
        sleep(wire::RECONNECT_INTERVAL).await;
    }
}

async fn handle(stream: UnixStream, events: &mpsc::Sender<Event>) -> anyhow::Result<Infallible> {
    let (reader, mut writer) = stream.into_split();
    let mut reader = Reader::new(reader);

    let hello = (timeout(TIMEOUT, reader.read()).await).context("it did not say Hello")??;
    let greeting = greet(&hello)?;
    write(&mut writer, &greeting).await?;
    if let ToWorker::Refuse { message } = greeting {
        bail!(message);
    }
    info!("the worker connected");
    let (outbox, mut outgoing) = mpsc::unbounded_channel();
    events.send(Event::Connected(outbox)).await?;
    events.send(Event::Received(hello)).await?;

    let receive = async {
        loop {
            let message = reader.read().await?;
            ensure!(
                !matches!(message, ToPlugin::Hello { .. }),
                "it said Hello twice"
            );
            events.send(Event::Received(message)).await?;
        }
    };
    let send = async {
        loop {
            let message = outgoing.recv().await.context("the slot has stopped")?;
            match write(&mut writer, &message).await {
                // The worker has gone, but its last report may still be unread.
                Err(error) if error.is::<std::io::Error>() => std::future::pending().await,
                written => written?,
            }
        }
    };
    tokio::select! {
        error = receive => error,
        error = send => error,
    }
}

fn greet(hello: &ToPlugin) -> Result<ToWorker, wire::Error> {
    let ToPlugin::Hello { protocol, tasks } = hello else {
        return Err(wire::Error::Handshake);
    };
    let message = if *protocol < OLDEST_PROTOCOL {
        format!(
            "the worker speaks protocol {protocol}, and the plugin needs {OLDEST_PROTOCOL} or \
             newer; delete the worker's pod to have it replaced"
        )
    } else if tasks.len() > MAX_HELD_TASKS {
        format!("a worker may hold at most {MAX_HELD_TASKS} tasks")
    } else {
        let protocol = PROTOCOL.min(*protocol);
        return Ok(ToWorker::Welcome { protocol });
    };
    Ok(ToWorker::Refuse { message })
}

async fn write(writer: &mut OwnedWriteHalf, message: &ToWorker) -> anyhow::Result<()> {
    let line = wire::encode(message)?;
    let written = timeout(TIMEOUT, writer.write_all(&line)).await;
    Ok(written.context("it stopped reading")??)
}

/// Reads messages, and pauses for the rest of any second whose allowance is spent.
struct Reader {
    stream: BufReader<OwnedReadHalf>,
    second_ends: Instant,
    messages: usize,
    bytes: usize,
}

impl Reader {
    fn new(stream: OwnedReadHalf) -> Self {
        Self {
            stream: BufReader::new(stream),
            second_ends: Instant::now(),
            messages: 0,
            bytes: 0,
        }
    }

    async fn read(&mut self) -> Result<ToPlugin, wire::Error> {
        if self.messages >= MAX_MESSAGES_PER_SECOND || self.bytes >= MAX_BYTES_PER_SECOND {
            sleep_until(self.second_ends).await;
        }
        if Instant::now() >= self.second_ends {
            self.second_ends = Instant::now() + Duration::from_secs(1);
            (self.messages, self.bytes) = (0, 0);
        }

        let mut line = Vec::new();
        let mut limited = (&mut self.stream).take(wire::MAX_MESSAGE_BYTES as u64);
        self.bytes += limited.read_until(b'\n', &mut line).await?;
        self.messages += 1;
        wire::read(&mut line.as_slice())
    }
}
