//! The control loop: apply what the watches have shown, run a cycle, and send its writes.

pub mod cycle;
mod rate_limit;
pub mod state;

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use kube::Client;
use tokio::sync::Semaphore;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, sleep_until};

use self::cycle::{commit, decide};
use self::rate_limit::RateLimit;
use self::state::OperatorState;
use crate::cache::watch;
use crate::executor;
use crate::executor::write::{Outcome, Write};
use crate::metrics::Metrics;
use crate::pod::template::WorkerTemplate;
use crate::settings::SettingsSource;

/// Bounds the load on the API server. Further writes wait their turn, in order.
const MAX_WRITES_IN_FLIGHT: usize = 64;
/// A burst of changes shares one cycle, but an endless burst must not delay that cycle.
const MAX_CHANGES_AT_ONCE: usize = 1024;
/// Alarms are set by the wall clock, which may be stepped.
const MAX_SLEEP: Duration = Duration::from_mins(1);

/// Runs the operator until the future is dropped, which drops the writes that are under way too.
pub async fn run(
    client: Client,
    template: WorkerTemplate,
    settings: SettingsSource,
    metrics: Arc<Metrics>,
) {
    let mut changes = watch::changes(&client, &settings).ready_chunks(MAX_CHANGES_AT_ONCE);
    let mut writes = JoinSet::new();
    let turns = Arc::new(Semaphore::new(MAX_WRITES_IN_FLIGHT));
    let mut state = OperatorState::new(metrics);
    let mut rate_limit = RateLimit::new(Instant::now());
    let mut alarm = Instant::now();
    loop {
        tokio::select! {
            batch = changes.next() => {
                let Some(batch) = batch else { return };
                for change in batch {
                    state.apply(change, Timestamp::now());
                }
            }
            Some(written) = writes.join_next() => finish(&mut state, written),
            () = sleep_until(alarm) => {}
        }
        while let Some(written) = writes.try_join_next() {
            finish(&mut state, written);
        }
        for (object, warning) in state.warnings.drain(..) {
            tracing::warn!("{}", warning.note);
            tokio::spawn(executor::publish(client.clone(), object, warning));
        }

        let (started, now) = (Instant::now(), Timestamp::now());
        if started < rate_limit.next() {
            alarm = rate_limit.next();
            continue;
        }
        state.forget_old(now);
        let decided = decide(&state, &template, now);
        let sleep = now.duration_until(decided.alarm).unsigned_abs();
        alarm = started + sleep.min(MAX_SLEEP);
        for write in commit(&mut state, decided, now) {
            let (client, turns) = (client.clone(), turns.clone());
            writes.spawn(async move {
                let _turn = turns.acquire().await;
                let outcome = executor::execute(client, &write).await;
                (write, outcome)
            });
        }
        rate_limit.spend(started, started.elapsed());
        tracing::debug!("decided in {:?}", started.elapsed());
    }
}

fn finish(state: &mut OperatorState, written: Result<(Arc<Write>, Outcome), JoinError>) {
    // Without its outcome the object would never be written again. A restart fixes that.
    let (write, outcome) = written.expect("a write does not panic");
    state.finish(&write, outcome, Timestamp::now());
}
