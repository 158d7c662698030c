//! The loop: take in what has happened, decide, and start the writes.

use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use jiff::Timestamp;
use kube::Client;

use crate::decide::decide;
use crate::world::World;
use crate::{WorkerTemplate, execute, watch};

/// Bounds the load on the API server, and the work of one decision.
const MAX_WRITES_IN_FLIGHT: usize = 64;
/// A burst of changes is decided on together, but an endless one must not put deciding off.
const MAX_CHANGES_AT_ONCE: usize = 1024;
/// Changes wake the loop at once. The ticks only notice back-offs and deadlines that have passed.
const BUSY_TICK: Duration = Duration::from_millis(250);
const QUIET_TICK: Duration = Duration::from_mins(1);

/// Runs the operator until the future is dropped.
pub async fn run(client: Client, template: WorkerTemplate) {
    let mut changes = watch::changes(&client).ready_chunks(MAX_CHANGES_AT_ONCE);
    let mut world = World::default();
    let mut in_flight = FuturesUnordered::new();
    loop {
        let tick = if world.is_quiet() {
            QUIET_TICK
        } else {
            BUSY_TICK
        };
        tokio::select! {
            batch = changes.next() => {
                let Some(batch) = batch else { return };
                for change in batch {
                    world.apply(change, Timestamp::now());
                }
            }
            Some((target, outcome)) = in_flight.next() => {
                world.ledger.finish(&target, outcome, Timestamp::now());
            }
            () = tokio::time::sleep(tick) => {}
        }
        while let Some(Some((target, outcome))) = in_flight.next().now_or_never() {
            world.ledger.finish(&target, outcome, Timestamp::now());
        }

        let now = Timestamp::now();
        world.forget_old(now);
        let room = MAX_WRITES_IN_FLIGHT - in_flight.len();
        for write in decide(&world, &template, now, room) {
            let (client, write) = (client.clone(), world.begin(write, now));
            in_flight.push(async move { (write.target(), execute::execute(client, &write).await) });
        }
    }
}
