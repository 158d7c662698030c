//! Keeps a server running, and gives each request exactly one outcome however often the server dies.
//!
//! A server that fails is restarted, and the requests that it lost are sent again, a few at a time.
//! A request is blamed only after it has failed twice on its own, on a server that can answer a
//! probe. A probe is the simplest possible request. It waits in the server's queue like any other,
//! so it is timed only once nothing else is in flight.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use tokio::task::JoinHandle;
use warmset_core::{Reason, Report, Sleep};
use warmset_openai::Rejection;
use warmset_storage::CancelToken;

use super::client::{NewText, ProbeResult, SendError};
use super::concurrency::ConcurrencyLimit;
use super::diagnosis::{Symptom, diagnose};
use super::executor::{AbortOnDrop, EXECUTOR, POLL_INTERVAL, block_on};
use super::in_flight::{Entry, InFlight, Sent};
use super::launch::Launch;
use super::log::oom_pattern;
use super::media::Media;
use super::request::Request;
use super::response::Response;
use super::server::Server;
use super::startup::{record, start_server};
use super::timer::Timer;
use crate::backend::interface::{Backend, Outcome, Preprocessor};
use crate::task::{RequestOptions, TaskError, TaskQueue};

const TRIES: u8 = 2;
/// A request is kept until it is answered, and one with images may be large.
const MAX_SENT_BYTES: usize = 256 << 20;
/// A server that fails this often with no answer in between is given up.
const MAX_CONSECUTIVE_FAULTS: u32 = 5;
/// How long to wait when a server with none of our requests says that it is busy, and not how long.
const BUSY_PAUSE: Duration = Duration::from_millis(250);
const MAX_BUSY_PAUSE: Duration = Duration::from_secs(30);
/// How many readiness checks a silent server gets before it counts as hung.
const CHECKS_PER_HANG: u32 = 4;

pub struct Supervisor {
    pub launch: Launch,
    queue: &'static TaskQueue,
    /// `None` once it has been given up.
    server: Option<Server>,
    limit: ConcurrencyLimit,
    unsent: VecDeque<Entry>,
    in_flight: InFlight,
    total_sent: usize,
    ended: Vec<(u64, Outcome)>,
    /// Each server gets a new channel, so that none is judged by the previous one's responses.
    events: (Sender<Event>, Receiver<Event>),
    activity: Activity,
    consecutive_faults: u32,
}

enum Event {
    Ready,
    Responded(u64, Result<Response, SendError>),
    /// The result of the probe that followed this request.
    Probed(u64, ProbeResult),
}

/// The times from which a hang is detected.
#[derive(Clone, Copy)]
struct Activity {
    responded: Instant,
    checked: Instant,
    answered: Instant,
    /// When a request last left the server, with or without an answer.
    departed: Instant,
    /// Since when the server has refused even a single request, and when to send the next.
    busy: Option<(Instant, Instant)>,
}

impl Activity {
    fn new() -> Self {
        let now = Instant::now();
        Self {
            responded: now,
            checked: now,
            answered: now,
            departed: now,
            busy: None,
        }
    }
}

impl Supervisor {
    pub fn start(
        launch: Launch,
        queue: &'static TaskQueue,
        cancel: &CancelToken,
        report: &mut Report,
    ) -> Result<Self, TaskError> {
        Ok(Self {
            server: Some(start_server(&launch, cancel, report)?),
            limit: ConcurrencyLimit::new(launch.concurrency),
            launch,
            queue,
            unsent: VecDeque::new(),
            in_flight: InFlight::default(),
            total_sent: 0,
            ended: Vec::new(),
            events: mpsc::channel(),
            activity: Activity::new(),
            consecutive_faults: 0,
        })
    }

    pub fn is_running(&mut self) -> bool {
        (self.server.as_mut()).is_some_and(|server| server.exit_within(Duration::ZERO).is_none())
    }

    pub fn resident_set_bytes(&self) -> u64 {
        self.server.as_ref().map_or(0, Server::resident_set_bytes)
    }

    /// The error continues a sentence that starts with "the server".
    pub fn sleep(&self, cancel: &CancelToken) -> Result<(), String> {
        self.control(|sleep| &sleep.path, cancel)
    }

    pub fn wake(&self, cancel: &CancelToken) -> Result<(), String> {
        self.control(|sleep| &sleep.wake_path, cancel)
    }

    fn control(&self, path: fn(&Sleep) -> &String, cancel: &CancelToken) -> Result<(), String> {
        let (Some(server), Some(sleep)) = (&self.server, &self.launch.runtime.sleep) else {
            return Err("had ended".to_owned());
        };
        block_on(server.client.control(path(sleep)), || cancel.check())
            .unwrap_or_else(|_| Err("had not answered when the task was stopped".to_owned()))
    }
}

impl Backend for &mut Supervisor {
    type Request = Request;

    fn begin(&mut self, options: &RequestOptions) -> Preprocessor<Request> {
        let (launch, options) = (self.launch.clone(), options.clone());
        Preprocessor {
            media: Some(Media::loader(&launch.runtime.media_hosts)),
            ..Preprocessor::new(true, move |line| Request::new(line, &options, &launch))
        }
    }

    fn has_capacity(&mut self) -> bool {
        self.unsent.is_empty()
            && self.in_flight.by_id.len() < self.limit.get()
            && self.in_flight.body_bytes() < MAX_SENT_BYTES
    }

    fn submit(&mut self, id: u64, request: Request) -> Result<(), Rejection> {
        if self.in_flight.by_id.is_empty() && self.unsent.is_empty() {
            self.activity = Activity::new();
        }
        self.unsent.push_back(Entry {
            id,
            request,
            failures: 0,
            is_suspect: false,
        });
        self.send();
        Ok(())
    }

    fn new_text(&mut self, mut on_text: impl FnMut(u64, &str)) {
        let texts = (self.in_flight.by_id.iter()).map(|(&id, sent)| (id, sent.new_text.take()));
        for (id, text) in texts.filter(|(_, text)| !text.is_empty()) {
            on_text(id, &text);
        }
    }

    fn abort(&mut self, is_unwanted: impl Fn(u64) -> bool) {
        self.in_flight.by_id.retain(|&id, _| !is_unwanted(id));
        self.unsent.retain(|entry| !is_unwanted(entry.id));
        self.clear_suspicion();
    }

    /// Waits briefly for requests to end. `cancel` cuts a restart short.
    fn step(
        &mut self,
        cancel: &CancelToken,
        report: &mut Report,
    ) -> Result<Vec<(u64, Outcome)>, TaskError> {
        let symptom = self.receive_events().or_else(|| self.check_health());
        let recovered = symptom.map_or(Ok(()), |it| self.recover(it, cancel, report));
        report.shrunk_batch = self.limit.shrunk().map(|requests| requests as u64);
        let ended = std::mem::take(&mut self.ended);
        if let Err(error) = recovered {
            self.queue.set_residency(Vec::new(), 0);
            return Err(error);
        }
        self.enforce_time_limits();
        self.clear_suspicion();
        self.send();
        if ended.is_empty() {
            thread::park_timeout(POLL_INTERVAL);
        }
        Ok(ended)
    }
}

impl Supervisor {
    fn send(&mut self) {
        let is_paused = (self.activity.busy).is_some_and(|(_, until)| Instant::now() < until)
            || self.in_flight.probed_at().is_some();
        while let Some(server) = self.server.as_ref().filter(|_| !is_paused)
            && self.in_flight.by_id.len() < self.limit.get()
            && let Some(entry) = self.unsent.pop_front()
        {
            let (id, at, new_text) = (entry.id, Instant::now(), NewText::default());
            let (client, request) = (server.client.clone(), entry.request.clone());
            // A stream is not streamed again, and a second failure is final. So neither may fail
            // only because a reused connection was closed.
            let may_reuse = request.streaming_body.is_none() && entry.failures == 0;
            let text = new_text.clone();
            let task = self.spawn(async move {
                let response = client.send(&request, may_reuse, &text).await;
                Some(Event::Responded(id, response))
            });
            let sent = Sent {
                entry,
                at,
                departed_before: self.total_sent - self.in_flight.by_id.len(),
                timer: Timer::start(at, self.limit.get()),
                new_text,
                probe: None,
                task: AbortOnDrop(task),
            };
            self.total_sent += 1;
            self.in_flight.by_id.insert(id, sent);
        }
    }

    fn spawn(&self, work: impl Future<Output = Option<Event>> + Send + 'static) -> JoinHandle<()> {
        let (events, request_loop) = (self.events.0.clone(), thread::current());
        EXECUTOR.spawn(async move {
            if work.await.is_some_and(|event| events.send(event).is_ok()) {
                request_loop.unpark();
            }
        })
    }

    /// A request whose response shows a symptom stays in flight, so that it is sent again.
    fn receive_events(&mut self) -> Option<Symptom> {
        let mut symptom = None;
        while let Ok(event) = self.events.1.try_recv() {
            match event {
                Event::Ready => self.activity.responded = Instant::now(),
                Event::Responded(id, Err(error @ SendError::Failed { .. })) => {
                    self.probe(id, error);
                }
                Event::Responded(id, response) => {
                    symptom = symptom.or(self.on_response(id, response));
                }
                Event::Probed(id, result) => symptom = symptom.or(self.on_probe(id, result)),
            }
        }
        symptom
    }

    /// Gives up waiting for the request, and finds out whether the server can answer at all.
    fn probe(&mut self, id: u64, cause: SendError) {
        let (Some(server), Some(mut sent)) = (&self.server, self.in_flight.by_id.remove(&id))
        else {
            return;
        };
        let (client, api) = (server.client.clone(), sent.entry.request.api);
        let now = Instant::now();
        let task = self.spawn(async move { Some(Event::Probed(id, client.probe(api).await)) });
        (sent.task, sent.probe) = (AbortOnDrop(task), Some((cause, now)));
        self.in_flight.by_id.insert(id, sent);
        self.in_flight.note_departure(now, false);
        self.activity.departed = now;
    }

    fn on_probe(&mut self, id: u64, result: ProbeResult) -> Option<Symptom> {
        let (cause, at) = self.in_flight.by_id.get_mut(&id)?.probe.take()?;
        match result {
            ProbeResult::Answered => self.in_flight.note_probe_answered(at, Instant::now()),
            ProbeResult::Responded => {}
            ProbeResult::Failed => {
                return self.out_of_memory(id, &cause).or(Some(match cause {
                    SendError::Failed { what, .. } => Symptom::Broken(what),
                    SendError::Rejected(_) | SendError::Busy(_) => Symptom::Silent,
                }));
            }
        }
        self.on_response(id, Err(cause))
    }

    fn enforce_time_limits(&mut self) {
        let now = Instant::now();
        let Some(entry) = self.in_flight.overdue(now) else {
            return;
        };
        let (id, time_limit) = (entry.id, entry.request.time_limit);
        let stalled_since = (self.in_flight.probed_at()).map(|at| at.max(self.activity.answered));
        self.probe(id, SendError::Rejected(Rejection::timed_out(time_limit)));
        // Either the server has hung, or its queue holds more requests that never end. Once that
        // queue is emptied, the probe tells which.
        if stalled_since.is_some_and(|since| now - since >= time_limit) {
            let queued = self.in_flight.withdraw(|sent| sent.probe.is_none());
            (queued.into_iter().rev()).for_each(|entry| self.unsent.push_front(entry));
        }
    }

    fn on_response(&mut self, id: u64, response: Result<Response, SendError>) -> Option<Symptom> {
        if let Some(symptom) = (response.as_ref().err()).and_then(|it| self.out_of_memory(id, it)) {
            return Some(symptom);
        }
        let (now, mut entry) = (Instant::now(), self.in_flight.by_id.remove(&id)?.entry);
        self.activity.responded = now;
        let busy = self.activity.busy.take();
        match response {
            Ok(response) => {
                self.limit.on_answer();
                self.in_flight.note_departure(now, true);
                (self.activity.answered, self.activity.departed) = (now, now);
                self.consecutive_faults = 0;
                self.ended.push((id, Ok(response.into_answer())));
            }
            Err(SendError::Rejected(rejection)) => self.ended.push((id, Err(rejection))),
            Err(SendError::Busy(wait)) => {
                self.limit.on_busy(self.in_flight.by_id.len());
                if self.in_flight.by_id.is_empty() {
                    let pause = wait
                        .unwrap_or(BUSY_PAUSE)
                        .clamp(POLL_INTERVAL, MAX_BUSY_PAUSE);
                    self.activity.busy = Some((busy.map_or(now, |(since, _)| since), now + pause));
                }
                self.unsent.push_front(entry);
            }
            Err(SendError::Failed { .. }) if entry.failures + 1 < TRIES => {
                entry.failures += 1;
                self.unsent.push_front(entry.for_retry());
            }
            Err(SendError::Failed { what, relayed }) => {
                (self.ended).push((id, Err(relayed.unwrap_or_else(|| blame_request(&what)))));
            }
        }
        None
    }

    /// Looks for one of the runtime's patterns in a failed request's response, and in the log.
    fn out_of_memory(&self, id: u64, error: &SendError) -> Option<Symptom> {
        let (SendError::Failed { relayed, .. }, sent) = (error, self.in_flight.by_id.get(&id)?)
        else {
            return None;
        };
        let message = relayed.as_ref().map(Rejection::message);
        let in_response = message.and_then(|message| oom_pattern(&self.launch.runtime, message));
        let in_log = || self.server.as_ref()?.log.oom_since(sent.at);
        (in_response.map(str::to_owned).or_else(in_log)).map(Symptom::OutOfMemory)
    }

    fn check_health(&mut self) -> Option<Symptom> {
        if !self.is_running() {
            return Some(Symptom::Exited);
        }
        let timeout = Duration::from_secs(self.launch.runtime.hang_seconds().into());
        let (last, is_old) = (self.activity, |at: Instant| at.elapsed() > timeout);
        let is_always_busy =
            self.in_flight.by_id.is_empty() && last.busy.is_some_and(|(since, _)| is_old(since));
        let is_probe_ignored = self.in_flight.has_only_probes() && is_old(last.departed);
        if is_old(last.responded) || is_always_busy || is_probe_ignored {
            return Some(Symptom::Silent);
        }
        if last.responded.max(last.checked).elapsed() > timeout / CHECKS_PER_HANG {
            self.activity.checked = Instant::now();
            let client = self.server.as_ref()?.client.clone();
            self.spawn(async move { client.check_ready().await.ok().map(|()| Event::Ready) });
        }
        None
    }

    /// Restarts the server and queues the lost requests again, unless that would not help.
    fn recover(
        &mut self,
        symptom: Symptom,
        cancel: &CancelToken,
        report: &mut Report,
    ) -> Result<(), TaskError> {
        let sent = self.in_flight.by_id.values();
        let since = (sent.clone().map(|it| it.at).min()).unwrap_or_else(Instant::now);
        // Requests that shared the server's memory with the lost ones may have been answered since.
        let overlapping = sent.map(|it| self.total_sent - it.departed_before).max();
        let overlapping = overlapping.unwrap_or(0).min(self.limit.get());
        let mut lost = self.in_flight.withdraw(|_| true);
        let server = self.server.take().expect("the server was started");
        let fault = diagnose(server, &self.launch, symptom, Some(since));
        tracing::warn!(lost = lost.len(), "{}", fault.failure());
        let failure = record(fault, report);

        let is_oom = [Reason::CudaOutOfMemory, Reason::HostOutOfMemory].contains(&failure.reason);
        self.consecutive_faults += u32::from(!is_oom);
        if self.consecutive_faults >= MAX_CONSECUTIVE_FAULTS || (is_oom && overlapping <= 1) {
            return Err(failure.into());
        } else if is_oom {
            self.limit.on_out_of_memory(overlapping);
        } else {
            self.limit.on_crash(lost.len());
        }
        let server = (self.server).insert(start_server(&self.launch, cancel, report)?);
        (self.events, self.activity) = (mpsc::channel(), Activity::new());

        if let ([alone], false) = (&mut lost[..], is_oom) {
            alone.failures += 1;
            if alone.failures >= TRIES {
                let probe = server.client.passes_probe(alone.request.api);
                if !block_on(probe, || cancel.check())? {
                    self.server = None;
                    return Err(failure.into());
                }
                let what = format!("failed each time that it was sent it ({})", failure.reason);
                self.ended.push((alone.id, Err(blame_request(&what))));
                lost.clear();
            }
        }
        // They go behind earlier suspects, whose answers show that a restart is worthwhile.
        for mut entry in lost {
            entry.is_suspect = true;
            self.unsent.push_back(entry);
        }
        Ok(())
    }

    fn clear_suspicion(&mut self) {
        let sent = self.in_flight.by_id.values().map(|sent| &sent.entry);
        if !sent.chain(&self.unsent).any(|entry| entry.is_suspect) {
            self.limit.on_suspects_cleared();
        }
    }
}

/// `what` continues a sentence that starts with "the server".
fn blame_request(what: &str) -> Rejection {
    let message =
        format!("the runtime's server answers other requests, but for this one it {what}");
    Rejection::line("server_error", message)
}
