//! One GPU's worker. It alone knows when its task will end.

use super::cluster::Cluster;
use super::outcome::{Activity, Replay, Span};
use super::status::{Report, Status};
use super::trace::Trace;
use crate::time::Time;

pub struct Worker {
    speed: f64,
    max_models: usize,
    /// The running task's end, and what it will then report.
    running: Option<(Time, Report)>,
}

impl Worker {
    pub fn new(cluster: &Cluster, gpu: usize) -> Self {
        let hardware = &cluster.gpus[gpu];
        let fitting = hardware.memory_bytes / cluster.model_bytes.max(1);
        Self {
            speed: hardware.speed,
            max_models: (cluster.models_per_gpu).min(fitting.try_into().unwrap_or(usize::MAX)),
            running: None,
        }
    }

    pub fn end(&self) -> Option<Time> {
        self.running.as_ref().map(|&(end, _)| end)
    }

    /// Ends its task, if that is due.
    pub fn finish(&mut self, status: &mut Status, now: Time) -> Option<Report> {
        let (_, report) = self.running.take_if(|(end, _)| *end <= now)?;
        status.tasks.pop_front();
        status.since = now;
        Some(report)
    }

    /// Begins its next task, if it has one and is free.
    pub fn begin(
        &mut self,
        status: &mut Status,
        world: (&Cluster, &Trace),
        now: Time,
        replay: &mut Replay,
    ) {
        let (cluster, trace) = world;
        let (None, Some(order)) = (&self.running, status.tasks.front().cloned()) else {
            return;
        };
        let start = (!status.has_worker).then_some(cluster.start);
        let load = (!status.resident.contains(&order.model)).then_some(cluster.load);
        status.resident.retain(|&model| model != order.model);
        while status.resident.len() >= self.max_models {
            let named = (order.evict.iter())
                .find_map(|victim| status.resident.iter().position(|model| model == victim));
            status.resident.remove(named.unwrap_or(0));
        }
        status.resident.push(order.model);
        (status.has_worker, status.since, status.cold) = (true, now, load.is_some());

        let ready = now + start.unwrap_or_default() + load.unwrap_or_default();
        let run = (order.job).map_or(Time::ZERO, |job| {
            let request = &trace.requests[job];
            let part = (order.range.zip(request.batch)).map_or(1.0, |(range, batch)| {
                range.len() as f64 / batch.requests as f64
            });
            request.run.div_f64(self.speed / part)
        });
        let mut record = |activity, from, until| {
            let (gpu, model) = (order.gpu, order.model);
            replay.spans.push(Span {
                gpu,
                model,
                activity,
                from,
                until,
            });
        };
        if let Some(job) = order.job {
            if load.is_some() {
                record(Activity::Load, now, ready);
            }
            record(Activity::Run, ready, ready + run);
            if order.number == 1 {
                replay.waits[job] = ready.saturating_sub(trace.requests[job].arrival);
                replay.cold_starts += usize::from(load.is_some());
            }
        } else {
            record(Activity::Prefetch, now, ready);
        }
        self.running = Some((
            ready + run,
            Report {
                order,
                start,
                load,
                run,
            },
        ));
    }
}
