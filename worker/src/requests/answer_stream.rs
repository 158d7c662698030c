//! Serves a task's answers while they are generated, in the protocol of [`warmset_core::feed`].
//!
//! A [`StreamWriter`] only appends to memory. The server copies from there on a thread of its own,
//! so no reader can delay a job.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::routing::get;
use axum::serve::ListenerExt;
use futures::{Stream, StreamExt, stream};
use tokio::sync::watch;
use warmset_core::feed::{MAX_PIECE_BYTES, MAX_TEXT_BYTES, PORT, Piece, path};
use warmset_wire::TaskId;

const MAX_READERS: usize = 16;
/// A reader that has caught up pauses for this long, so that it seldom holds the lock.
const PAUSE: Duration = Duration::from_millis(10);

/// The streams of the running tasks. A task's stream stays readable until another task starts.
#[derive(Clone, Default)]
pub struct AnswerStreams(watch::Sender<BTreeMap<String, watch::Receiver<Answers>>>);

/// Dropping it ends the task's stream.
pub struct StreamWriter(watch::Sender<Answers>);

#[derive(Default)]
struct Answers {
    /// For each prompt: its text so far, and whether that is complete.
    texts: BTreeMap<u64, (String, bool)>,
    bytes: usize,
    is_full: bool,
    has_waiting_reader: AtomicBool,
}

impl AnswerStreams {
    /// Serves readers for as long as the process lives. Tasks run just the same if that fails.
    pub fn start() -> Self {
        let streams = Self::default();
        let server = streams.clone();
        thread::spawn(move || {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PORT));
            if let Err(error) = listener.and_then(|listener| server.serve(listener)) {
                tracing::warn!("answers are not streamed: port {PORT}: {error}");
            }
        });
        streams
    }

    pub fn open(&self, task: &TaskId) -> StreamWriter {
        let (writer, answers) = watch::channel(Answers::default());
        self.0.send_modify(|streams| {
            streams.retain(|_, answers| !has_ended(answers));
            streams.insert(task.0.clone(), answers);
        });
        StreamWriter(writer)
    }

    #[tokio::main(flavor = "current_thread")]
    async fn serve(self, listener: TcpListener) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        let mut readers = VecDeque::<TcpStream>::new();
        let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(move |socket| {
            socket.set_nodelay(true).ok();
            readers.retain(|reader| !matches!(reader.peek(&mut [0]), Ok(0)));
            readers.extend(socket.as_fd().try_clone_to_owned().map(TcpStream::from));
            // The oldest connection is closed, so that stalled readers cannot lock others out.
            for oldest in readers.drain(..readers.len().saturating_sub(MAX_READERS)) {
                oldest.shutdown(Shutdown::Both).ok();
            }
        });
        let router = Router::new().route(&path("{task}"), get(respond));
        axum::serve(listener, router.with_state(self)).await
    }
}

/// The response starts at once, and its body waits for the task to start.
async fn respond(State(streams): State<AnswerStreams>, Path(task): Path<String>) -> Body {
    let answers = stream::once(async move {
        let mut streams = streams.0.subscribe();
        let streams = streams.wait_for(|it| it.contains_key(&task)).await.ok()?;
        Some(streams[&task].clone())
    });
    let pieces = answers.flat_map(stream::iter).flat_map(follow);
    Body::from_stream(pieces.map(|piece| serde_json::to_string(&piece).map(|line| line + "\n")))
}

fn follow(answers: watch::Receiver<Answers>) -> impl Stream<Item = Piece> {
    let state = (answers, BTreeMap::new());
    stream::unfold(state, |(mut answers, mut sent)| async move {
        loop {
            let has_ended = has_ended(&answers);
            let piece = answers.borrow_and_update().next_piece(&mut sent);
            if piece.is_some() || has_ended {
                return piece.zip(Some((answers, sent)));
            }
            tokio::time::sleep(PAUSE).await;
            (answers.borrow().has_waiting_reader).store(true, Ordering::Relaxed);
            answers.changed().await.ok();
        }
    })
}

fn has_ended(answers: &watch::Receiver<Answers>) -> bool {
    answers.has_changed().is_err()
}

impl StreamWriter {
    /// Whether a reader has read everything, and is waiting for more.
    pub fn has_waiting_reader(&self) -> bool {
        self.0.borrow().has_waiting_reader.load(Ordering::Relaxed)
    }

    /// Appends to the answer to the task's prompt `index`.
    pub fn push(&self, index: u64, text: &str) {
        self.0
            .send_modify(|answers| answers.add(index, text, false));
    }

    /// Ends that answer. `whole` includes what was pushed, and is empty if the prompt failed.
    pub fn finish(&self, index: u64, whole: &str) {
        self.0.send_modify(|answers| {
            let pushed = answers.texts.get(&index).map_or("", |(text, _)| text);
            answers.add(index, whole.strip_prefix(pushed).unwrap_or_default(), true);
        });
    }
}

impl Answers {
    fn add(&mut self, index: u64, new: &str, is_last: bool) {
        *self.has_waiting_reader.get_mut() = false;
        self.is_full |= self.bytes + new.len() > MAX_TEXT_BYTES;
        if !self.is_full {
            self.bytes += new.len();
            let (text, is_complete) = self.texts.entry(index).or_default();
            text.push_str(new);
            *is_complete |= is_last;
        }
    }

    /// The first text that a reader lacks. For each answer, `sent` has the number of bytes that the
    /// reader has had, and whether it has had the last.
    fn next_piece(&self, sent: &mut BTreeMap<u64, (usize, bool)>) -> Option<Piece> {
        self.texts.iter().find_map(|(&index, (text, is_complete))| {
            let (sent_bytes, has_last) = sent.entry(index).or_default();
            let new = &text[*sent_bytes..];
            let text = new[..new.floor_char_boundary(MAX_PIECE_BYTES)].to_owned();
            let last = *is_complete && !*has_last && text.len() == new.len();
            *sent_bytes += text.len();
            *has_last |= last;
            (last || !text.is_empty()).then_some(Piece { index, text, last })
        })
    }
}

#[cfg(test)]
mod tests;
