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

mod finish;
mod forecast;
mod prefetch;
mod shelves;
mod worth;

use std::borrow::Cow;
use std::cmp::Reverse;

use warmset_core::ModelKey;

pub use self::forecast::Forecast;
use self::shelves::Shelves;
use crate::fleet::Fleet;
use crate::{Job, Why, WorkerAge};

/// With more GPUs than this to choose from, only the most promising are priced.
const PRICE_ALL_UP_TO: usize = 64;

pub enum Choice {
    Take {
        gpu: usize,
        why: Why,
        evict: Vec<ModelKey>,
    },
    Await {
        gpu: usize,
    },
}

/// Its fields are in the order in which they rank it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Offer {
    failures: usize,
    price_seconds: f64,
    compute_capability: Reverse<(u32, u32)>,
    gpu: usize,
    finish_seconds: f64,
}

impl<'a> Forecast<'a> {
    /// At least one of `gpus`, which are all that the job may use, must be idle. `suits` says
    /// of any GPU whether its memory lets it be one of them.
    pub fn choose(
        &mut self,
        fleet: &Fleet<'a>,
        job: &'a Job<'a>,
        gpus: &[usize],
        suits: &dyn Fn(usize) -> bool,
    ) -> Choice {
        self.catch_up(fleet);
        let model = self.model_of(job);
        let gpus = self.promising(fleet, job, model, gpus, suits);
        let best = |wanted: &dyn Fn(usize) -> bool| {
            (gpus.iter().filter(|&&gpu| wanted(gpu)))
                .map(|&gpu| self.offer(job, model, gpu))
                .reduce(|best, offer| if offer < best { offer } else { best })
        };
        let holds = |gpu: usize| self.cards[gpu].holds(model);
        // An overdue job waits only for a GPU that holds its model, and takes the first that is
        // idle. So forecasts that keep changing cannot put it off for ever.
        let overdue = job.is_overdue(self.now);
        // Another tenant's new worker may keep its GPU for a whole turn, or never start.
        let comes_free = |gpu: usize| {
            let card = &self.cards[gpu];
            card.gpu.worker_age == WorkerAge::Established || card.tenant == Some(job.tenant())
        };

        let idle = best(&|gpu| fleet.slots[gpu].is_idle()).expect("one is idle");
        let busy = best(&|gpu| {
            job.holds.is_none()
                && fleet.slots[gpu].tasks > 0
                && comes_free(gpu)
                && (!overdue || (holds(gpu) && !holds(idle.gpu)))
        });
        match busy {
            Some(busy)
                if busy.failures <= idle.failures && busy.price_seconds < idle.price_seconds =>
            {
                Choice::Await { gpu: busy.gpu }
            }
            _ => Choice::Take {
                gpu: idle.gpu,
                why: Why::EarliestFinish {
                    seconds: idle.finish_seconds,
                },
                // A worker that is replaced takes its models with it. Another tenant's are secret.
                evict: if self.cards[idle.gpu].tenant == Some(job.tenant()) {
                    self.keys(&self.victims(idle.gpu, model))
                } else {
                    Vec::new()
                },
            },
        }
    }

    fn promising<'g>(
        &mut self,
        fleet: &Fleet<'a>,
        job: &Job<'a>,
        model: usize,
        gpus: &'g [usize],
        suits: &dyn Fn(usize) -> bool,
    ) -> Cow<'g, [usize]> {
        if gpus.len() <= PRICE_ALL_UP_TO {
            return gpus.into();
        }
        let shelves = self.shelves.take().unwrap_or_else(|| Shelves::new(self));
        let shortlist = shelves.shortlist(self, fleet, job, model, suits);
        self.shelves = Some(shelves);
        shortlist.into()
    }

    fn offer(&self, job: &Job, model: usize, gpu: usize) -> Offer {
        let card = &self.cards[gpu];
        let (setup, run) = self.seconds_for(gpu, model, job.size);
        let finish_seconds = card.free_in_seconds + setup + run;
        let victims = self.victims(gpu, model);
        Offer {
            failures: job.failures_on(card.gpu),
            price_seconds: finish_seconds
                + setup * self.backlog
                + self.worth_of_all(gpu, &victims)
                + self.blocking(gpu, setup + run, &victims, model),
            compute_capability: Reverse(card.gpu.compute_capability),
            gpu,
            finish_seconds,
        }
    }
}
