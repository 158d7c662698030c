//! Whose turn it is.
//!
//! Each namespace has a line for each priority, with its oldest job first and, last, its batches that
//! want one more worker. The lines of one priority take turns, so that one's backlog cannot starve
//! another: first the namespace that keeps the fewest GPUs busy, then the one served longest ago.
//!
//! Between priorities the highest goes first, but a line gains a level for each step of ageing that
//! it has waited, and loses them all once it is served. So a backlog of old jobs gets one of them past
//! the higher ones every few steps, and never all at once.
//!
//! That alone could starve a job that can use few GPUs, since later jobs spend its line's turns on
//! the others. So overdue jobs that have just been overtaken form a line that goes before the rest.
//! A job that has a reservation is in that line too, or GPUs would be taken as fast as they came free.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, VecDeque};

use foldhash::{HashMap, HashSet};
use warmset_core::{Mount, Priority};

use crate::filter::Filter;
use crate::fleet::{Fleet, Request, Slot};
use crate::snapshot::{Identity, Job, WorkerAge};
use crate::time::Time;

/// How many of a new worker's waiting jobs are tried, so that a backlog that cannot use it costs little.
const MAX_TRIED: usize = 64;

/// Requests, by the identity and the PVCs that their jobs need.
type Backlogs<'a> = HashMap<(Identity<'a>, &'a [Mount]), VecDeque<usize>>;

pub struct Queue<'a> {
    /// By priority.
    levels: [BinaryHeap<Reverse<Line<'a>>>; Priority::ALL.len()],
    /// By request. One that was placed out of turn stays in its line until it reaches the front.
    decided: Vec<bool>,
    /// The requests of jobs that have no worker, the most urgent first. Most cycles never need them.
    backlogs: Option<Backlogs<'a>>,
}

/// Its fields are in the order in which they rank it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Line<'a> {
    /// Its aged levels, if it is overtaken or has aged past every priority. Only the first line of a
    /// priority is compared with other priorities, so a stream of new jobs could hide these for ever.
    urgency: Reverse<u8>,
    /// The namespace's busy GPUs, and when it was last served. Overtaken jobs have none.
    share: Option<(usize, Option<Time>)>,
    /// Each request's count of workers, creation time and index, the first in turn first.
    requests: VecDeque<(usize, Time, usize)>,
    /// When ageing last helped one of them.
    promoted: Time,
    namespace: &'a str,
}

impl<'a> Queue<'a> {
    pub fn new(fleet: &Fleet<'a>) -> Self {
        let (snapshot, learner, now) = (fleet.snapshot, fleet.learner, fleet.now);
        let mut lines: HashMap<_, Vec<_>> = HashMap::default();
        let mut reserving = HashSet::default();
        for &Request {
            id, job, workers, ..
        } in &fleet.requests
        {
            let has_reservation = workers == 0 && job.reserved_node.is_some();
            if has_reservation {
                reserving.insert((job.namespace, job.priority));
            }
            let is_overtaken = has_reservation
                || (workers == 0 && job.is_overdue(now) && learner.was_overtaken(job));
            let line = lines.entry((job.namespace, job.priority, is_overtaken));
            line.or_default().push((workers, job.created, id));
        }
        let mut levels: [BinaryHeap<_>; _] = Default::default();
        for ((namespace, priority, is_overtaken), mut jobs) in lines {
            jobs.sort_unstable();
            let last_served = snapshot.last_served.get(namespace).copied();
            // A reservation has spent its line's levels, though its job has not been served yet.
            let promoted = (reserving.contains(&(namespace, priority)).then_some(&now))
                .or_else(|| snapshot.last_promoted.get(&(namespace, priority)));
            let mut line = Line {
                urgency: Reverse(0),
                share: (!is_overtaken).then(|| (fleet.served(namespace), last_served)),
                requests: jobs.into(),
                promoted: (promoted.copied().filter(|_| !is_overtaken)).unwrap_or_default(),
                namespace,
            };
            line.note_age(fleet);
            levels[priority.level()].push(Reverse(line));
        }
        Self {
            levels,
            decided: vec![false; fleet.requests.len()],
            backlogs: None,
        }
    }

    pub fn peek(&self, fleet: &Fleet<'a>) -> Option<Request<'a>> {
        let turns = self.levels.iter().enumerate().filter_map(|(level, lines)| {
            let Reverse(line) = lines.peek()?;
            let (&(.., id), aged_levels) = (line.requests.front()?, line.aged_levels(fleet));
            let turn = Request {
                aged_levels,
                is_overtaken: line.share.is_none(),
                ..fleet.requests[id]
            };
            Some((level + usize::from(aged_levels), turn))
        });
        // Of equal ranks the lower priority wins, having waited longer.
        let first = turns.min_by_key(|&(rank, _)| Reverse(rank));
        first.map(|(_, turn)| turn)
    }

    /// Ends the turn that [`Self::peek`] gave. If the job was served, the fleet shows it already.
    pub fn advance(&mut self, turn: Request, is_served: bool, fleet: &Fleet) {
        let lines = &mut self.levels[turn.job.priority.level()];
        let Some(Reverse(mut line)) = lines.pop() else {
            return;
        };
        line.requests.pop_front();
        if is_served {
            line.refresh(fleet);
            if turn.aged_levels > 0 {
                line.promoted = fleet.now;
            }
        }
        if !line.requests.is_empty() {
            line.note_age(fleet);
            lines.push(Reverse(line));
        }
        self.remove(turn.id, fleet);
    }

    /// Takes a request out of the queue, whether or not it is its turn.
    pub fn remove(&mut self, id: usize, fleet: &Fleet) {
        self.decided[id] = true;
        // Only the first line of each priority matters.
        for lines in &mut self.levels {
            while let Some(mut first) = lines.peek_mut() {
                match first.0.requests.front().copied() {
                    None => drop(PeekMut::pop(first)),
                    Some((.., id)) if self.decided[id] => {
                        first.0.requests.pop_front();
                        first.0.note_age(fleet);
                    }
                    // A namespace that is served falls back in its other lines too.
                    Some(_) if first.0.is_stale(fleet) => first.0.refresh(fleet),
                    Some(_) => break,
                }
            }
        }
    }

    /// The request that gets the GPU out of turn, because `newcomer` would replace a
    /// [new](WorkerAge::New) worker that can run it. In strict fair order, three namespaces on two GPUs
    /// would replace a worker for every job. A GPU is never left idle for this.
    pub fn keeper(&mut self, fleet: &Fleet<'a>, gpu: usize, newcomer: &Job) -> Option<Request<'a>> {
        let slot = &fleet.slots[gpu];
        let tenant = slot.worker.tenant()?;
        let members = || fleet.members(gpu).map(|member| &fleet.slots[member]);
        if !(slot.gpu.worker_age == WorkerAge::New && members().all(Slot::is_idle))
            || slot.serves(newcomer)
            || fleet.limit_for(tenant.namespace, slot.width()).is_some()
        {
            return None;
        }
        let backlogs = self.backlogs.get_or_insert_with(|| {
            let mut firsts: Vec<_> = fleet.requests.iter().filter(|it| it.workers == 0).collect();
            firsts.sort_by_key(|it| (Reverse(it.job.priority), it.job.created));
            let mut backlogs = Backlogs::default();
            for Request { id, job, .. } in firsts {
                (backlogs
                    .entry((job.tenant().identity(), &job.profile.pvcs[..]))
                    .or_default())
                .push_back(*id);
            }
            backlogs
        });
        let can_run = |&Request { id, job, .. }: &Request| {
            !self.decided[id]
                && slot.serves(job)
                && job.priority >= newcomer.priority
                && job.not_before <= fleet.now
                && members().all(|&Slot { gpu, .. }| {
                    Filter::of(job).allows(gpu, &fleet.snapshot.nodes[gpu.node])
                        && gpu.obstacle(&fleet.snapshot.nodes[gpu.node]).is_none()
                        && job.failures_on(gpu) == 0
                        && !job.oom_on.contains(&gpu.name)
                        && (fleet.learner.footprint(job))
                            .is_none_or(|it| it.fits(gpu.usable_bytes()))
                })
        };
        // The jobs that need just what the worker has go before those that need no PVC.
        [&tenant.profile.pvcs[..], &[]]
            .into_iter()
            .find_map(|pvcs| {
                let backlog = backlogs.get_mut(&(tenant.identity(), pvcs))?;
                while backlog.front().is_some_and(|&id| self.decided[id]) {
                    backlog.pop_front();
                }
                (backlog.iter().take(MAX_TRIED).map(|&id| fleet.requests[id])).find(can_run)
            })
    }
}

impl Line<'_> {
    fn aged_levels(&self, fleet: &Fleet) -> u8 {
        match self.requests.front() {
            Some(&(0, created, _)) => {
                (fleet.snapshot).aged_levels(created.max(self.promoted), fleet.now)
            }
            _ => 0,
        }
    }

    fn note_age(&mut self, fleet: &Fleet) {
        let levels = self.aged_levels(fleet);
        let is_urgent = self.share.is_none() || usize::from(levels) >= Priority::ALL.len();
        self.urgency = Reverse(if is_urgent { levels } else { 0 });
    }

    fn is_stale(&self, fleet: &Fleet) -> bool {
        (self.share).is_some_and(|(served, _)| served != fleet.served(self.namespace))
    }

    fn refresh(&mut self, fleet: &Fleet) {
        self.share = (self.share).map(|_| (fleet.served(self.namespace), Some(fleet.now)));
    }
}
