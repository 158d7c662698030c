//! Keeps a server running, and sees each request through.
//!
//! A server that fails is started again, and what it lost is sent again, a few at a time. A request is
//! blamed only once it has failed twice on its own, on a server that can answer the simplest one.
//! That probe waits in the server's queue like any request, so it is timed only once it is alone.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use tokio::task::JoinHandle;
use warmset_core::{Reason, RuntimeFault};
use warmset_storage::{CancelToken, Cancelled};

use super::Launch;
use super::call::{Answer, Call, Ended, Refusal};
use super::client::{RangeRetries, Soundness};
use super::clock::Clock;
use super::fault::{Symptom, diagnose};
use super::in_flight::{Entry, InFlight, Probe, Sent};
use super::log::oom_pattern;
use super::server::Server;
use super::start::ready_server;
use super::tasks::{Aborting, POLL, TASKS, wait_for};
use super::window::Window;

const TRIES: u8 = 2;
/// A server that fails so often with no answer in between is given up.
const MAX_FRUITLESS_FAULTS: u32 = 5;
/// How long a server that is busy with nothing of ours is left alone, unless it says.
const BUSY_PAUSE: Duration = Duration::from_millis(250);
const MAX_BUSY_PAUSE: Duration = Duration::from_secs(30);
/// A silent server is asked so often whether it is ready, before it counts as hung.
const PROBES_PER_HANG: u32 = 4;

pub struct Service {
    pub launch: Launch,
    /// `None` once it has been given up.
    server: Option<Server>,
    window: Window,
    sent: InFlight,
    /// How many have been sent in all.
    sendings: usize,
    unsent: VecDeque<Entry>,
    ended: Vec<Ended>,
    /// Each server has its own, so that none is judged by the last one's replies.
    news: (Sender<News>, Receiver<News>),
    watch: Watch,
    fruitless_faults: u32,
    /// The latest that nobody has taken.
    fault: Option<RuntimeFault>,
}

/// Why a service has dropped every request.
pub enum Stopped {
    Cancelled,
    Failed(RuntimeFault),
}

impl From<Cancelled> for Stopped {
    fn from(_: Cancelled) -> Self {
        Self::Cancelled
    }
}

enum News {
    Ready,
    Reply(u64, Result<Answer, RangeRetries>),
    /// What came of the probe that followed this request.
    Probed(u64, Soundness),
}

/// The times by which a hang is told.
struct Watch {
    heard: Instant,
    probed: Instant,
    answered: Instant,
    /// When a request last left the server, with an answer or without.
    departed: Instant,
    /// Since when it has turned away even a lone request, and when it may be sent the next.
    busy: Option<(Instant, Instant)>,
}

impl Watch {
    fn new() -> Self {
        let now = Instant::now();
        Self {
            heard: now,
            probed: now,
            answered: now,
            departed: now,
            busy: None,
        }
    }
}

impl Service {
    pub fn start(launch: Launch, cancel: &CancelToken) -> Result<Self, Stopped> {
        Ok(Self {
            server: Some(ready_server(&launch, cancel)?),
            window: Window::new(launch.runtime.concurrency()),
            launch,
            sent: InFlight::default(),
            sendings: 0,
            unsent: VecDeque::new(),
            ended: Vec::new(),
            news: mpsc::channel(),
            watch: Watch::new(),
            fruitless_faults: 0,
            fault: None,
        })
    }

    pub fn is_running(&mut self) -> bool {
        (self.server.as_mut()).is_some_and(|server| server.exit_within(Duration::ZERO).is_none())
    }

    pub fn resident_set_bytes(&self) -> Option<u64> {
        self.server.as_ref()?.resident_set_bytes()
    }

    pub fn has_room(&self) -> bool {
        self.unsent.is_empty() && self.sent.by_id.len() < self.window.size()
    }

    pub fn is_idle(&self) -> bool {
        self.sent.by_id.is_empty() && self.unsent.is_empty()
    }

    pub fn shrunk_batch(&self) -> Option<usize> {
        self.window.shrunk()
    }

    /// The latest failure that the work has gone on after.
    pub fn take_fault(&mut self) -> Option<RuntimeFault> {
        self.fault.take()
    }

    pub fn enqueue(&mut self, id: u64, call: Call, time_limit: Option<Duration>) {
        if self.is_idle() {
            self.watch = Watch::new();
        }
        self.unsent.push_back(Entry {
            id,
            call,
            time_limit: time_limit.unwrap_or(Duration::MAX),
            failures: 0,
            is_suspect: false,
        });
        self.send_what_fits();
    }

    pub fn abort(&mut self, is_unwanted: impl Fn(u64) -> bool) {
        self.sent.by_id.retain(|&id, _| !is_unwanted(id));
        self.unsent.retain(|entry| !is_unwanted(entry.id));
        self.clear_suspicion();
    }

    /// Waits briefly for requests to end. `cancel` cuts a restart short.
    pub fn step(&mut self, cancel: &CancelToken) -> Result<Vec<Ended>, Stopped> {
        if let Some(symptom) = self.listen().or_else(|| self.examine())
            && let Err(stopped) = self.recover(symptom, cancel)
        {
            self.abort(|_| true);
            self.ended.clear();
            return Err(stopped);
        }
        self.enforce_time_limits();
        self.clear_suspicion();
        self.send_what_fits();
        if self.ended.is_empty() {
            thread::park_timeout(POLL);
        }
        Ok(std::mem::take(&mut self.ended))
    }

    fn send_what_fits(&mut self) {
        let is_paused = (self.watch.busy).is_some_and(|(_, until)| Instant::now() < until)
            || self.sent.probed_at().is_some();
        while let Some(server) = self.server.as_ref().filter(|_| !is_paused)
            && self.sent.by_id.len() < self.window.size()
            && let Some(entry) = self.unsent.pop_front()
        {
            let (client, sending) = (server.client.clone(), entry.clone());
            let (id, at) = (entry.id, Instant::now());
            let task =
                self.spawn(async move { Some(News::Reply(id, sending.exchange(&client).await)) });
            let sent = Sent {
                entry,
                at,
                gone_before: self.sendings - self.sent.by_id.len(),
                clock: Clock::start(at, self.window.size()),
                probe: None,
                task: Aborting(task),
            };
            self.sendings += 1;
            self.sent.by_id.insert(id, sent);
        }
    }

    fn spawn(&self, work: impl Future<Output = Option<News>> + Send + 'static) -> JoinHandle<()> {
        let (news, waiter) = (self.news.0.clone(), thread::current());
        TASKS.spawn(async move {
            if work.await.is_some_and(|item| news.send(item).is_ok()) {
                waiter.unpark();
            }
        })
    }

    /// Takes in every reply. A request that shows a symptom stays among those that are sent.
    fn listen(&mut self) -> Option<Symptom> {
        let mut symptom = None;
        while let Ok(news) = self.news.1.try_recv() {
            let found = match news {
                News::Ready => {
                    self.watch.heard = Instant::now();
                    None
                }
                News::Reply(id, Err(cause @ RangeRetries::Failed { .. })) => {
                    self.send_probe(id, cause, Instant::now());
                    None
                }
                News::Reply(id, reply) => self.take_reply(id, reply),
                News::Probed(id, soundness) => self.take_probe(id, soundness),
            };
            symptom = symptom.or(found);
        }
        symptom
    }

    /// Gives up waiting for the request, and finds out whether the server can answer at all.
    fn send_probe(&mut self, id: u64, cause: RangeRetries, now: Instant) {
        let (Some(server), Some(mut sent)) = (&self.server, self.sent.by_id.remove(&id)) else {
            return;
        };
        let (client, api) = (server.client.clone(), sent.entry.call.api);
        let task = self.spawn(async move { Some(News::Probed(id, client.probe(api).await)) });
        (sent.task, sent.probe) = (Aborting(task), Some(Probe { cause, at: now }));
        self.sent.by_id.insert(id, sent);
        self.sent.note_departure(now, false);
        self.watch.departed = now;
    }

    fn take_probe(&mut self, id: u64, soundness: Soundness) -> Option<Symptom> {
        let Probe { cause, at } = self.sent.by_id.get_mut(&id)?.probe.take()?;
        if soundness == Soundness::Fails {
            let lack_of_memory = self.lack_of_memory(&self.sent.by_id[&id], &cause);
            return lack_of_memory.or(Some(match cause {
                RangeRetries::Failed { what, .. } => Symptom::Unsound(what),
                RangeRetries::Refused(_) | RangeRetries::Busy(_) => Symptom::Silent,
            }));
        }
        if soundness == Soundness::Answers {
            self.sent.note_overtaking(at, Instant::now());
        }
        self.take_reply(id, Err(cause))
    }

    fn enforce_time_limits(&mut self) {
        let now = Instant::now();
        let Some(&Entry { id, time_limit, .. }) = self.sent.overdue(now) else {
            return;
        };
        let stalled_since = self.sent.probed_at().map(|at| at.max(self.watch.answered));
        self.send_probe(id, RangeRetries::Refused(Refusal::TimedOut), now);
        // Either the server has hung, or its queue holds more requests that never end. With the
        // queue emptied, the probe tells which.
        if stalled_since.is_some_and(|since| now - since >= time_limit) {
            let queued = self.sent.withdraw(|sent| sent.probe.is_none());
            for entry in queued.into_iter().rev() {
                self.unsent.push_front(entry.unheard());
            }
        }
    }

    fn take_reply(&mut self, id: u64, reply: Result<Answer, RangeRetries>) -> Option<Symptom> {
        let (now, sent) = (Instant::now(), self.sent.by_id.get(&id)?);
        if let Some(symptom) = (reply.as_ref().err()).and_then(|it| self.lack_of_memory(sent, it)) {
            return Some(symptom);
        }
        let mut entry = self.sent.by_id.remove(&id)?.entry;
        self.watch.heard = now;
        let busy = self.watch.busy.take();
        let outcome = match reply {
            Ok(answer) => {
                self.window.answered();
                self.sent.note_departure(now, true);
                (self.watch.answered, self.watch.departed) = (now, now);
                self.fruitless_faults = 0;
                Ok(answer)
            }
            Err(RangeRetries::Refused(refusal)) => Err(refusal),
            Err(RangeRetries::Busy(wait)) => {
                self.window.was_busy(self.sent.by_id.len());
                if self.sent.by_id.is_empty() {
                    let until = now + wait.unwrap_or(BUSY_PAUSE).clamp(POLL, MAX_BUSY_PAUSE);
                    self.watch.busy = Some((busy.map_or(now, |(since, _)| since), until));
                }
                self.unsent.push_front(entry);
                return None;
            }
            Err(RangeRetries::Failed { .. }) if entry.failures + 1 < TRIES => {
                entry.failures += 1;
                self.unsent.push_front(entry.unheard());
                return None;
            }
            Err(RangeRetries::Failed { what, said }) => Err(said.unwrap_or(Refusal::Failed(what))),
        };
        self.ended.push(Ended { id, outcome });
        None
    }

    fn lack_of_memory(&self, sent: &Sent, setback: &RangeRetries) -> Option<Symptom> {
        let RangeRetries::Failed { said, .. } = setback else {
            return None;
        };
        let in_reply = match said {
            Some(Refusal::Said { message, .. }) => oom_pattern(&self.launch.runtime, message),
            _ => None,
        };
        let in_log = || self.server.as_ref()?.log.oom_since(sent.at);
        (in_reply.map(str::to_owned).or_else(in_log)).map(Symptom::OutOfMemory)
    }

    fn examine(&mut self) -> Option<Symptom> {
        if !self.is_running() {
            return Some(Symptom::Exited);
        }
        let patience = Duration::from_secs(self.launch.runtime.hang_seconds().into());
        let Watch {
            heard,
            probed,
            departed,
            busy,
            ..
        } = self.watch;
        let is_turned_away =
            busy.is_some_and(|(since, _)| self.sent.by_id.is_empty() && since.elapsed() > patience);
        let is_probe_ignored = self.sent.has_only_probes() && departed.elapsed() > patience;
        if heard.elapsed() > patience || is_turned_away || is_probe_ignored {
            return Some(Symptom::Silent);
        }
        if heard.max(probed).elapsed() > patience / PROBES_PER_HANG {
            self.watch.probed = Instant::now();
            let client = self.server.as_ref()?.client.clone();
            self.spawn(async move { client.is_ready().await.then_some(News::Ready) });
        }
        None
    }

    fn recover(&mut self, symptom: Symptom, cancel: &CancelToken) -> Result<(), Stopped> {
        let since = self.sent.by_id.values().map(|sent| sent.at).min();
        // Those that shared the server's memory may have been answered by now.
        let overlaps = self
            .sent
            .by_id
            .values()
            .map(|it| self.sendings - it.gone_before);
        let crowd = overlaps.max().unwrap_or(0).min(self.window.size());
        let mut lost = self.sent.withdraw(|_| true);
        let server = self
            .server
            .take()
            .expect("a stopped service is not stepped");
        let since = since.unwrap_or_else(Instant::now);
        let fault = diagnose(server, &self.launch, symptom, Some(since));
        tracing::warn!(lost = lost.len(), "{}", fault.failure());

        let is_oom = matches!(
            fault.reason,
            Reason::CudaOutOfMemory | Reason::HostOutOfMemory
        );
        self.fruitless_faults += u32::from(!is_oom);
        if self.fruitless_faults >= MAX_FRUITLESS_FAULTS || (is_oom && crowd <= 1) {
            return Err(Stopped::Failed(fault));
        }
        if is_oom {
            self.window.ran_out_of_memory(crowd);
        } else {
            self.window.crashed(lost.len());
        }
        let server = self.server.insert(ready_server(&self.launch, cancel)?);
        (self.news, self.watch) = (mpsc::channel(), Watch::new());

        if let ([alone], false) = (&mut lost[..], is_oom) {
            alone.failures += 1;
            if alone.failures >= TRIES {
                let (client, api) = (server.client.clone(), alone.call.api);
                if !wait_for(async move { client.is_sound(api).await }, cancel)? {
                    self.server = None;
                    return Err(Stopped::Failed(fault));
                }
                let what = format!("failed each time that it was sent it ({})", fault.reason);
                let (id, outcome) = (alone.id, Err(Refusal::Failed(what)));
                self.ended.push(Ended { id, outcome });
                lost.clear();
            }
        }
        // Behind the other suspects, whose answers show that the server is worth starting again.
        self.unsent.extend(lost.into_iter().map(|entry| Entry {
            is_suspect: true,
            ..entry.unheard()
        }));
        self.fault = Some(fault);
        Ok(())
    }

    fn clear_suspicion(&mut self) {
        let sent = self.sent.by_id.values().map(|sent| &sent.entry);
        if !sent.chain(&self.unsent).any(|entry| entry.is_suspect) {
            self.window.has_no_suspects();
        }
    }
}
