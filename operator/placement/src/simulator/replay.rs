//! The clock: it moves from one event to the next, and plans after each.

use super::cluster::{Cluster, Error, Strategy};
use super::control::Control;
use super::outcome::Replay;
use super::status::Status;
use super::trace::Trace;
use super::worker::Worker;
use crate::time::Time;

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
        totals: vec![Time::ZERO; trace.requests.len()],
        ..Replay::default()
    };

    let (mut now, mut last_change) = (Time::ZERO, Time::ZERO);
    loop {
        let arrival = arrivals.peek().map(|(_, request)| request.arrival);
        let change = workers.iter().filter_map(Worker::end).chain(arrival).min();
        // Ticks thin out over a long quiet spell, so that hours of load do not take hours to replay.
        let tick = (control.replan_at).map(|at| at.max(now + now.saturating_sub(last_change) / 32));
        let Some(next) = change.into_iter().chain(tick).min() else {
            return Ok(replay);
        };
        now = next;
        if change == Some(now) {
            last_change = now;
        }

        for (worker, status) in workers.iter_mut().zip(&mut statuses) {
            let report = worker.finish(status, now);
            let finished = report.as_ref().and_then(|it| control.finished(it, now));
            if let Some(job) = finished {
                replay.totals[job] = now.saturating_sub(trace.requests[job].arrival);
            }
            // A batch's worker is not idle between two of its ranges.
            let goes_on = finished.is_none()
                && report.is_some_and(|it| it.order.range.is_some())
                && !matches!(strategy, Strategy::PodPerJob);
            if status.tasks.is_empty()
                && !goes_on
                && idle_limit.is_some_and(|l| now >= status.since + l)
            {
                *status = Status::default();
            }
            worker.begin(status, (cluster, trace), now, &mut replay);
        }
        while let Some((job, request)) = arrivals.next_if(|(_, request)| request.arrival <= now) {
            control.arrived(job, request.model, request.batch, now);
        }
        // A batch that was given a range may be due another at once.
        let mut is_due = true;
        while std::mem::take(&mut is_due) {
            for order in control.decide(&mut statuses, now)? {
                let gpu = order.gpu;
                is_due |= order.range.is_some();
                statuses[gpu].tasks.push_back(order);
                workers[gpu].begin(&mut statuses[gpu], (cluster, trace), now, &mut replay);
            }
        }
    }
}
