//! The clock: it moves from one event to the next, and plans after each.

use super::control::{Control, Status};
use super::worker::Worker;
use super::{Cluster, Error, Replay, Strategy, Trace};
use crate::{REPLAN_AFTER, Time};

pub fn replay(trace: &Trace, cluster: &Cluster, strategy: &Strategy) -> Result<Replay, Error> {
    let fits = (cluster.gpus.iter()).any(|gpu| gpu.memory_bytes >= cluster.model_bytes);
    if !fits || cluster.models_per_gpu == 0 {
        return Err(Error::NothingFits);
    }
    let idle_limit = match strategy {
        Strategy::PodPerJob => Some(Time::ZERO),
        _ => cluster.idle_limit,
    };
    let mut control = Control::new(cluster, strategy);
    let mut statuses = vec![Status::default(); cluster.gpus.len()];
    let mut workers: Vec<_> = (0..statuses.len())
        .map(|gpu| Worker::new(cluster, gpu))
        .collect();
    let mut arrivals = trace.requests.iter().enumerate().peekable();
    let mut replay = Replay {
        waits: vec![Time::ZERO; trace.requests.len()],
        spans: Vec::new(),
    };

    let (mut now, mut last_change) = (Time::ZERO, Time::ZERO);
    loop {
        let arrival = arrivals.peek().map(|(_, request)| request.arrival);
        let change = workers.iter().filter_map(Worker::end).chain(arrival).min();
        let Some(change) = change else {
            return Ok(replay);
        };
        // Ticks thin out over a long quiet spell, so that hours of load do not take hours to replay.
        let tick = now + REPLAN_AFTER.max(now.saturating_sub(last_change) / 32);
        if control.is_deferring && tick < change {
            now = tick;
        } else {
            (now, last_change) = (change, change);
        }

        for (worker, status) in workers.iter_mut().zip(&mut statuses) {
            if let Some(report) = worker.finish(status, now) {
                control.finished(&report);
            }
            if status.tasks.is_empty() && idle_limit.is_some_and(|l| now >= status.since + l) {
                *status = Status::default();
            }
            worker.begin(status, (cluster, trace), now, &mut replay);
        }
        while let Some((job, request)) = arrivals.next_if(|(_, request)| request.arrival <= now) {
            control.arrived(job, request.model, now);
        }
        for order in control.decide(&statuses, now)? {
            let gpu = order.gpu;
            statuses[gpu].tasks.push_back(order);
            workers[gpu].begin(&mut statuses[gpu], (cluster, trace), now, &mut replay);
        }
    }
}
