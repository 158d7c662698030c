//! Whether a GPU that exists would reach a waiting job before a new node could.

use foldhash::HashMap;

use super::work::{self, JOIN_SECONDS};
use crate::filter::{FeasibleSets, Filter};
use crate::fleet::Fleet;
use crate::score::Fastest;
use crate::snapshot::{Demand, Job};

pub struct Backlogs<'a> {
    /// For each GPU, the work that it has and that is lined up for it.
    seconds: Vec<f64>,
    /// For each filter, how many of its GPUs or groups of them, from the first, are known to have too much.
    full: HashMap<Filter<'a>, usize>,
}

impl<'a> Backlogs<'a> {
    pub fn new(fleet: &Fleet<'a>, fastest: &mut Fastest<'a>) -> Self {
        let learner = fleet.learner;
        let forecasts = fastest.forecast(fleet).gpus.iter().zip(&fleet.slots);
        let seconds = forecasts.map(|(forecast, slot)| {
            // A task that overruns may need as long again.
            let overrun = slot.gpu.tasks.first().map_or(0.0, |task| {
                let known = learner.known(task.namespace, &task.model);
                fleet.now.saturating_sub(task.since).as_secs_f64()
                    - learner.run_seconds(known, slot.gpu.product, Some(task.size))
            });
            forecast.free_in_seconds.max(overrun)
        });
        let mut seconds: Vec<_> = seconds.collect();
        // A batch's tasks show only its next few seconds.
        for job in &fleet.snapshot.jobs {
            if let Demand::Ranges(batch) = &job.demand
                && let Some(remaining) = work::remaining_seconds(learner, job, batch)
            {
                let each = remaining / work::workers(batch).max(1) as f64;
                let working = batch.members.iter().filter(|it| !it.ranges.is_empty());
                for &gpu in working.flat_map(|member| &member.gpus) {
                    seconds[gpu] = seconds[gpu].max(each);
                }
            }
        }
        Self {
            seconds,
            full: HashMap::default(),
        }
    }

    /// Lines up `seconds` of the job's work for a GPU that would soon reach it, if there is one. An
    /// overdue job has heard that for long enough.
    pub fn line_up(
        &mut self,
        fleet: &Fleet<'a>,
        feasible: &mut FeasibleSets<'a>,
        job: &Job<'a>,
        seconds: f64,
    ) -> bool {
        if job.is_overdue(fleet.now) {
            return false;
        }
        let feasible = feasible.of(fleet.snapshot, job);
        let footprint = fleet.learner.footprint(job);
        let full = self.full.entry(Filter::of(job)).or_default();
        if job.gpu_count() > 1 {
            while let Some(group) = feasible.groups.get(*full) {
                let is_soon = |&gpu: &usize| {
                    self.seconds[gpu] < JOIN_SECONDS
                        && footprint.is_none_or(|it| it.fits(fleet.slots[gpu].gpu.usable_bytes()))
                };
                let soon: Vec<_> = group.iter().copied().filter(is_soon).collect();
                if let Some(set) = soon.get(..job.gpu_count()) {
                    // The job starts once the last of them is free.
                    let start = set.iter().map(|&gpu| self.seconds[gpu]).fold(0.0, f64::max);
                    for &gpu in set {
                        self.seconds[gpu] = start + seconds;
                    }
                    return true;
                }
                *full += 1;
            }
            return false;
        }
        let fitting = feasible.fitting(fleet.snapshot, footprint.as_ref());
        while *full < fitting {
            let gpu = feasible.gpus[*full];
            let backlog = &mut self.seconds[gpu];
            if *backlog < JOIN_SECONDS && fleet.slots[gpu].has_room_for(job) {
                *backlog += seconds;
                return true;
            }
            *full += 1;
        }
        false
    }
}
