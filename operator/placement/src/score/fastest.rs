//! `Fastest`: the GPU on which a job should finish first, counting the delay to later jobs too.
//!
//! Everything is priced in seconds of waiting. A GPU's price for a job is
//!
//! ```text
//! until it is free + a worker's start + the load + the run     the job's own time
//! + the worth of the copies that are evicted                   later jobs must load them again
//! + the waits for its other models while it is occupied        later jobs find them busy
//! ```
//!
//! A job is only ever assigned to an idle GPU. If a busy one is cheaper the job stays in the queue,
//! and the question is asked again with whatever has been learnt by then.

use std::borrow::Cow;
use std::cmp::Reverse;

use warmset_core::ModelKey;

use super::forecast::{Forecast, Load};
use super::index::CandidateIndex;
use crate::fleet::Fleet;
use crate::plan::Why;
use crate::snapshot::{Job, WorkerAge};

/// With more GPUs than this to choose from, only the most promising are priced.
const PRICE_ALL_UP_TO: usize = 64;

/// The GPU that a job's policy prefers, and whether the job is assigned to it or waits for it.
pub enum Pick {
    Take(usize, Why, Vec<ModelKey>),
    /// As [`Wait::Sooner`](crate::Wait::Sooner).
    Sooner(usize),
    /// As [`Wait::Behind`](crate::Wait::Behind).
    Behind(usize),
}

impl Pick {
    pub fn gpu(&self) -> usize {
        let (Self::Take(gpu, ..) | Self::Sooner(gpu) | Self::Behind(gpu)) = *self;
        gpu
    }
}

/// The forecast and the index are costly, so each is made only once a job needs it.
#[derive(Default)]
pub struct Fastest<'a> {
    forecast: Option<Forecast<'a>>,
    index: Option<CandidateIndex<'a>>,
    /// How many of the fleet's bookings they account for.
    booked: usize,
}

/// Its fields are in the order in which they rank it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Offer {
    failures: usize,
    /// Whether a job that needs one GPU would cost a worker with several all of them.
    replaces_wide_worker: bool,
    price_seconds: f64,
    compute_capability: Reverse<(u32, u32)>,
    /// Of equal offers, the lowest wins.
    tie_break: usize,
    gpu: usize,
    finish_seconds: f64,
}

impl<'a> Fastest<'a> {
    /// At least one of `gpus`, which are all that the job may use, must be idle. `suits` says
    /// of any GPU whether its memory lets it be one of them.
    pub fn choose(
        &mut self,
        fleet: &Fleet<'a>,
        job: &Job<'a>,
        gpus: &[usize],
        suits: &dyn Fn(usize) -> bool,
    ) -> Pick {
        let (forecast, load, gpus) = self.candidates(fleet, job, gpus, suits);
        let offer = |gpu: usize| offer(forecast, fleet, job, load, &[gpu]);
        let is_idle = |&gpu: &usize| fleet.slots[gpu].is_idle_for(job);
        let idle = best(gpus.iter().copied().filter(is_idle).map(offer)).expect("one is idle");
        let may_wait = |&gpu: &usize| may_wait(forecast, fleet, job, load, gpu, idle.gpu);
        let busy = best(gpus.iter().copied().filter(may_wait).map(offer));
        pick(forecast, load, idle, busy)
    }

    /// The same for a job that needs several GPUs. At least one of `sets` must be idle, and of equally
    /// good ones the first is chosen. The pick names a set by its representative.
    pub fn choose_set(&mut self, fleet: &Fleet<'a>, job: &Job<'a>, sets: &[Vec<usize>]) -> Pick {
        let forecast = self.forecast(fleet);
        let load = forecast.load_of(job);
        let offers = sets.iter().enumerate().map(|(tie_break, set)| Offer {
            // The caller has weighed failures over the whole set.
            failures: 0,
            tie_break,
            ..offer(forecast, fleet, job, load, set)
        });
        let (idle, busy): (Vec<_>, Vec<_>) = offers.partition(|it| fleet.slots[it.gpu].is_idle());
        let idle = best(idle.into_iter()).expect("one is idle");
        let may_wait = |it: &Offer| may_wait(forecast, fleet, job, load, it.gpu, idle.gpu);
        pick(
            forecast,
            load,
            idle,
            best(busy.into_iter().filter(may_wait)),
        )
    }

    /// Of those of `gpus` that suit the job, the one that should finish it first, and in how many
    /// seconds, whatever that would cost other jobs.
    pub fn earliest_finish(
        &mut self,
        fleet: &Fleet<'a>,
        job: &Job<'a>,
        gpus: &[usize],
        suits: &dyn Fn(usize) -> bool,
    ) -> Option<(usize, f64)> {
        let (forecast, load, gpus) = self.candidates(fleet, job, gpus, suits);
        (gpus.iter().filter(|&&gpu| suits(gpu)))
            .map(|&gpu| {
                (
                    gpu,
                    offer(forecast, fleet, job, load, &[gpu]).finish_seconds,
                )
            })
            .min_by(|(_, a), (_, b)| a.total_cmp(b))
    }

    /// The forecast, with everything that has been decided so far under any policy.
    pub fn forecast(&mut self, fleet: &Fleet<'a>) -> &mut Forecast<'a> {
        let forecast = self.forecast.get_or_insert_with(|| Forecast::new(fleet));
        for &(job, gpu) in &fleet.bookings[self.booked..] {
            forecast.book_job(gpu, job);
            for member in fleet.members(gpu) {
                if member != gpu {
                    forecast.book_member(member, gpu);
                }
                if let Some(index) = &mut self.index {
                    index.update(forecast, member);
                }
            }
        }
        self.booked = fleet.bookings.len();
        forecast
    }

    fn candidates<'g>(
        &mut self,
        fleet: &Fleet<'a>,
        job: &Job<'a>,
        gpus: &'g [usize],
        suits: &dyn Fn(usize) -> bool,
    ) -> (&Forecast<'a>, Load<'a>, Cow<'g, [usize]>) {
        let load = self.forecast(fleet).load_of(job);
        let forecast = self.forecast.as_ref().expect("it was just made");
        if gpus.len() <= PRICE_ALL_UP_TO {
            return (forecast, load, gpus.into());
        }
        let index = (self.index).get_or_insert_with(|| CandidateIndex::new(forecast));
        let shortlist = index.shortlist(forecast, fleet, job, load, suits);
        (forecast, load, shortlist.into())
    }
}

fn best(offers: impl Iterator<Item = Offer>) -> Option<Offer> {
    offers.reduce(|best, offer| if offer < best { offer } else { best })
}

/// Whether the job may wait for this GPU when it could have the `idle` one.
fn may_wait(
    forecast: &Forecast,
    fleet: &Fleet,
    job: &Job,
    load: Load,
    gpu: usize,
    idle: usize,
) -> bool {
    let (slot, is_warm) = (&fleet.slots[gpu], |gpu: usize| {
        forecast.gpus[gpu].is_warm(load)
    });
    job.may_wait_for_busy_gpu()
        && slot.tasks > 0
        && slot.has_room_for(job)
        && !slot.is_reserved
        && slot.width() == job.gpu_count()
        // Another tenant's new worker may keep its GPU for a whole turn, or never start.
        && (slot.gpu.worker_age == WorkerAge::Established || forecast.gpus[gpu].serves(load))
        // An overdue job waits only for a GPU that holds its model, and takes the first that is
        // idle. So forecasts that keep changing cannot put it off for ever.
        && (!job.is_overdue(fleet.now) || (is_warm(gpu) && !is_warm(idle)))
}

fn pick<'a>(forecast: &Forecast<'a>, load: Load<'a>, idle: Offer, busy: Option<Offer>) -> Pick {
    if let Some(busy) = busy
        && busy.failures <= idle.failures
        && busy.price_seconds < idle.price_seconds
    {
        return Pick::Sooner(busy.gpu);
    }
    // A worker that is replaced takes its models with it. Another tenant's are secret.
    let victims = (forecast.gpus[idle.gpu].serves(load)).then(|| forecast.victims(idle.gpu, load));
    let seconds = idle.finish_seconds;
    let evict = forecast.keys(&victims.unwrap_or_default());
    Pick::Take(idle.gpu, Why::EarliestFinish { seconds }, evict)
}

/// The offer of one worker on `gpus`.
fn offer<'a>(
    forecast: &Forecast<'a>,
    fleet: &Fleet,
    job: &Job,
    load: Load<'a>,
    gpus: &[usize],
) -> Offer {
    let gpu = fleet.representative(gpus);
    let state = &forecast.gpus[gpu];
    let (setup, run) = forecast.seconds_for(gpu, load, job.size);
    let finish_seconds = state.free_in_seconds + setup + run;
    let mut price_seconds = finish_seconds + setup * forecast.backlog;
    for first in fleet.workers_on(gpus).map(|gpu| fleet.first_member(gpu)) {
        let victims = forecast.victims(first, load);
        price_seconds += forecast.worth_of_all(first, &victims);
        price_seconds += forecast.blocking(first, setup + run, &victims, load.model);
    }
    Offer {
        failures: job.failures_on(state.gpu),
        replaces_wide_worker: gpus.len() == 1 && fleet.slots[gpu].width() > 1,
        price_seconds,
        compute_capability: Reverse(state.gpu.compute_capability),
        tie_break: state.is_on_empty_node.into(),
        gpu,
        finish_seconds,
    }
}
