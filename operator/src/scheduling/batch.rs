//! The tasks that a batch wants next, and where.
//!
//! A GPU joins through the planner, like any job's. From then on it gets its next range directly, a
//! range ahead, until it can no longer run the job or another job's turn has come.

use std::collections::BTreeMap;

use jiff::Timestamp;
use warmset_core::{Pinned, Range, Spans, Stage, Step};
use warmset_placement::REPLAN_AFTER;

use warmset_crds::InferenceJob;
use warmset_placement::ranges::{Member, RangeAllocator, Speed};

use crate::cache::derived::CachedJob;
use crate::history::worker_stats::WorkerStats;
use crate::meta::uid;
use crate::reconcile::job::demand::{self, Next, Ranges};
use crate::reconcile::job::{halt, isolation};
use crate::reconcile::reservations::Reservations;
use crate::reconcile::view::View;

pub struct Demand<'a> {
    view: View<'a>,
    pub cached: &'a CachedJob,
    last_task: u32,
    kind: Kind<'a>,
}

enum Kind<'a> {
    /// Prepare or Finalize.
    One(Step),
    Ranges(Box<Crew<'a>>),
    /// Its next step waits for its status to be written. It was on this GPU, which is idle.
    BetweenSteps(&'a str),
}

struct Crew<'a> {
    pinned: &'a Pinned,
    allocator: RangeAllocator,
    /// In the allocator's order: those with a range, the fastest first, and then those that are idle.
    seats: Vec<Seat<'a>>,
    /// The GPUs that have run out of ranges while it is still the job's turn on them.
    kept: Vec<&'a str>,
    /// How many GPUs have a range, or are kept for one.
    workers: usize,
    /// How many of those have joined in this decision.
    newcomers: usize,
    parallelism: usize,
    /// The ranges that have cost retries or crashes. A GPU that may be their cause should not get them again.
    setbacks: Spans,
}

struct Seat<'a> {
    gpu: &'a str,
    /// Whether it could take a range now.
    has_room: bool,
    /// It has failed since it last answered. Only the planner, which backs off, gives it more.
    has_failed: bool,
}

impl<'a> Demand<'a> {
    /// `None` for a job with inline prompts.
    pub fn of(
        view: View<'a>,
        demand: demand::Demand<'a>,
        reservations: &Reservations,
    ) -> Option<Self> {
        let kind = match demand.next {
            Next::Prompts => return None,
            Next::Step(step) => Kind::One(step),
            Next::Ranges(batch) => Kind::Ranges(Box::new(Crew::of(
                view,
                &demand.job.object,
                &batch,
                reservations,
            ))),
            Next::AwaitingStatus(task) => Kind::BetweenSteps(task.gpu()),
        };
        Some(Self {
            view,
            cached: demand.job,
            last_task: demand.last_task,
            kind,
        })
    }

    pub fn is_between_steps(&self) -> bool {
        matches!(self.kind, Kind::BetweenSteps(_))
    }

    /// How many GPUs have its ranges, if it wants any for ranges.
    pub fn workers(&self) -> Option<usize> {
        self.crew().map(|crew| crew.workers)
    }

    /// The idle GPUs that no other job may have yet. A first range may take less time than a report
    /// does, and the job would lose a GPU as soon as it had loaded its model there.
    pub fn kept(&self) -> &[&'a str] {
        match &self.kind {
            Kind::One(_) => &[],
            Kind::Ranges(crew) => &crew.kept,
            Kind::BetweenSteps(gpu) => std::slice::from_ref(gpu),
        }
    }

    /// How many more GPUs it could use.
    pub fn vacancies(&self) -> usize {
        let steps = usize::from(!self.is_between_steps());
        self.crew().map_or(steps, |crew| {
            let useful = usize::try_from(crew.allocator.room_for_newcomers()).unwrap_or(usize::MAX);
            crew.parallelism.saturating_sub(crew.workers).min(useful)
        })
    }

    /// About how many requests one more GPU would answer.
    pub fn requests_for_one(&self) -> u64 {
        (self.crew()).map_or(0, |c| {
            c.allocator.room_for_newcomers() / c.parallelism as u64
        })
    }

    pub fn is_publishing(&self) -> bool {
        matches!(self.kind, Kind::One(Step::Finalize { .. }))
    }

    /// Its place in its namespace's queue. Each range sends it to the back, or a long batch would
    /// always be the oldest job.
    pub fn waits_since(&self) -> Timestamp {
        let job = &*self.cached.object;
        let all_stats = self.view.history.worker_stats.of(uid(job));
        let served = all_stats.map(|(_, stats)| stats.served);
        let placed = job.attempts().iter().map(|attempt| attempt.placed_at.0);
        let last = served.chain(placed).max().filter(|_| self.crew().is_some());
        last.unwrap_or_default().max(halt::active_since(job))
    }

    /// The number and the step of the task for a GPU that the planner has chosen.
    pub fn for_newcomer(&mut self, gpu: &str) -> Option<(u32, Step)> {
        let (speed, vacancies) = (self.speed(gpu), self.vacancies());
        let step = match &mut self.kind {
            Kind::One(step) => step.clone(),
            Kind::BetweenSteps(_) => return None,
            Kind::Ranges(crew) => {
                let range = crew
                    .allocator
                    .for_newcomer(speed, vacancies, &crew.setbacks)?;
                crew.workers += 1;
                crew.newcomers += 1;
                crew.run(range)
            }
        };
        self.last_task = self.last_task.saturating_add(1);
        Some((self.last_task, step))
    }

    /// The next task of each GPU that is due one, and the GPUs that the job lets go to another.
    /// `may_keep` says whether a GPU can still run the job, and `is_owed` whether a job is waiting that
    /// has a better right to it.
    pub fn for_members(
        &mut self,
        may_keep: impl Fn(&str) -> bool,
        is_owed: impl Fn(&str) -> bool,
    ) -> (Vec<(&'a str, u32, Step)>, Vec<&'a str>) {
        let (view, job) = (self.view, uid(&*self.cached.object));
        let Kind::Ranges(crew) = &mut self.kind else {
            return Default::default();
        };
        let is_turn_over = |gpu| {
            let stats = view.history.worker_stats.get(job, gpu);
            stats.is_none_or(|stats| view.clock.has_reached(stats.turn_end()))
        };
        let is_leaving = |gpu| is_owed(gpu) && is_turn_over(gpu);
        let members = crew.seats.iter().map(|seat| seat.gpu);
        let leaving = members.filter(|&gpu| is_leaving(gpu)).collect();
        let stayers: Vec<_> = (crew.seats.iter().enumerate())
            .take(crew.parallelism.saturating_sub(crew.newcomers))
            .filter(|(_, seat)| !seat.has_failed && may_keep(seat.gpu) && !is_leaving(seat.gpu))
            .collect();
        crew.allocator
            .count_on(stayers.iter().map(|&(member, _)| member));
        let mut tasks = Vec::new();
        for (member, seat) in stayers.into_iter().filter(|(_, seat)| seat.has_room) {
            if let Some(range) = crew.allocator.for_member(member) {
                self.last_task = self.last_task.saturating_add(1);
                tasks.push((seat.gpu, self.last_task, crew.run(range)));
            }
        }
        if crew.allocator.is_all_dealt() && crew.parallelism > 1 {
            view.clock.wake_at(view.clock.now + REPLAN_AFTER);
        }
        (tasks, leaving)
    }

    fn crew(&self) -> Option<&Crew<'a>> {
        match &self.kind {
            Kind::One(_) | Kind::BetweenSteps(_) => None,
            Kind::Ranges(crew) => Some(crew),
        }
    }

    fn speed(&self, gpu: &str) -> Option<Speed> {
        let worker_stats = &self.view.history.worker_stats;
        worker_stats.get(uid(&*self.cached.object), gpu)?.speed
    }
}

impl<'a> Crew<'a> {
    fn of(
        view: View<'a>,
        job: &InferenceJob,
        batch: &Ranges<'a>,
        reservations: &Reservations,
    ) -> Self {
        let pinned = batch.pinned;
        let live = batch
            .live
            .iter()
            .map(|&(task, first_seen, _)| (task, first_seen));
        let by_speed = |(_, a): &(_, Member), (_, b): &(_, Member)| {
            let [a, b] = [a, b].map(|m| m.working_speed().map_or(0.0, Speed::per_second));
            b.total_cmp(&a)
        };
        let (mut members, mut kept) = (
            view.history
                .worker_stats
                .members(uid(job), live, view.clock.now),
            Vec::new(),
        );
        for task in &batch.succeeded {
            let (gpu, worker_stats) = (task.gpu(), &view.history.worker_stats);
            if let ([], Some(stats)) = (reservations.on(gpu), worker_stats.get(uid(job), gpu))
                && !view.clock.has_reached(stats.turn_end())
                && members.insert(gpu, idle_member(stats)).is_none()
            {
                kept.push(gpu);
            }
        }
        kept.sort_unstable();
        let mut members: Vec<_> = members.into_iter().collect();
        members.sort_by(by_speed);
        let workers = members.len();
        let mut withheld = batch.done.clone();
        for range in isolation::deferred(job) {
            withheld.insert(range);
        }
        let has_others = withheld.requests() < pinned.requests;
        let withheld = if has_others { &withheld } else { &batch.done };
        let allocator_of = |members: &[(&str, Member)]| {
            let members: Vec<_> = members.iter().map(|(_, member)| member.clone()).collect();
            let suspects = isolation::suspects(job).to_vec();
            RangeAllocator::new(pinned.requests, withheld, &members)
                .limited_by(move |first| isolation::group_end(&suspects, first))
        };
        let mut allocator = allocator_of(&members);
        // Until the end an idle GPU comes back through the planner. Now it can only relieve another.
        if allocator.is_all_dealt() {
            let all_stats = view.history.worker_stats.of(uid(job));
            let idle = all_stats.filter(|(gpu, _)| reservations.on(gpu).is_empty());
            let idle = idle.filter(|(gpu, _)| kept.binary_search(gpu).is_err());
            members.extend(idle.map(|(gpu, stats)| (gpu, idle_member(stats))));
            members[workers..].sort_by(by_speed);
            allocator = allocator_of(&members);
        }

        let running: BTreeMap<_, _> = (batch.live.iter())
            .filter(|(.., is_running)| *is_running)
            .map(|(task, ..)| (task.gpu(), &task.status))
            .collect();
        let seats = members.iter().map(|&(gpu, ref member)| Seat {
            gpu,
            has_failed: has_failed_since_progress(view, job, gpu),
            has_room: match (reservations.on(gpu), running.get(gpu)) {
                ([], _) => true,
                // A range is not queued behind a load, which may take long or fail.
                ([_], Some(Some(report))) => report.stage == Stage::Generating,
                ([_], Some(None)) => member.speed.is_some(),
                _ => false,
            },
        });
        let retried = job
            .batch_record()
            .range_retries
            .iter()
            .map(|setback| setback.range);
        let crashed = isolation::suspects(job).iter().filter(|it| it.crashes > 0);
        let setbacks = retried.chain(crashed.map(|it| it.range));
        Self {
            pinned,
            allocator,
            seats: seats.collect(),
            kept,
            workers,
            newcomers: 0,
            // A second GPU must not choose a context length of its own.
            parallelism: if job.context_depends_on_gpu() && job.pinned_context_length().is_none() {
                1
            } else {
                job.parallelism().max(1) as usize
            },
            setbacks: setbacks.filter(|_| workers > 0).collect(),
        }
    }

    fn run(&self, range: Range) -> Step {
        let pinned = self.pinned.clone();
        Step::Run { pinned, range }
    }
}

fn has_failed_since_progress(view: View, job: &InferenceJob, gpu: &str) -> bool {
    let stats = view.history.worker_stats.get(uid(job), gpu);
    // An attempt's end is stored without its fraction of a second.
    let since = stats.map(|stats| stats.advanced.as_second());
    let failed = job.attempts().iter().filter(|attempt| attempt.has_failed());
    (failed.filter(|attempt| attempt.gpus == [gpu]))
        .any(|attempt| attempt.ended_at.as_ref().map(|end| end.0.as_second()) >= since)
}

fn idle_member(stats: &WorkerStats) -> Member {
    Member {
        speed: stats.speed,
        ..Member::default()
    }
}
