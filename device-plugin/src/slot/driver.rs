//! The loop that connects the node's state machine to kubelet, the API server and the workers.
//!
//! Each slot has one write in flight at a time, and the workers are served meanwhile. So a slow API
//! server delays only status.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;
use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::Instrument;
use warmset_core::Tier;

use super::io::{Input, Shared, SlotIo};
use super::state::NodeState;
use crate::allocation::{Endpoint, ResidentModels};
use crate::api::{Outcome, Write};
use crate::clock::Now;

/// Each slot is served at least this often, to retry a socket that failed to open and to notice a
/// change of the calendar clock.
const MAX_SLEEP: Duration = Duration::from_secs(1);

struct Driver {
    node: Arc<Shared>,
    state: NodeState,
    slots: BTreeMap<u32, SlotIo>,
    /// When each slot is next served. A slot that is not listed is due now.
    wake_at: BTreeMap<u32, Instant>,
    writing: FuturesUnordered<BoxFuture<'static, (u32, Write, Outcome)>>,
    tasks: JoinSet<Infallible>,
}

/// It fails if any of `tasks` panics.
pub async fn run(node: Arc<Shared>, tasks: JoinSet<Infallible>) -> anyhow::Result<Infallible> {
    let mut objects = node.objects.changes.clone();
    let mut inventory = node.inventory.clone();
    let mut cache = node.cache.usage.clone();
    let mut driver = Driver {
        state: NodeState::new(node.objects.node.clone(), node.timeouts),
        node,
        slots: BTreeMap::new(),
        wake_at: BTreeMap::new(),
        writing: FuturesUnordered::new(),
        tasks,
    };
    driver.observe();
    loop {
        let idle = driver.serve_due_slots();
        let mut inputs: FuturesUnordered<_> = (driver.slots.iter_mut())
            .map(|(&slot, io)| async move { (slot, io.next_input().await) })
            .collect();
        let next_input = async move { inputs.next().await };
        tokio::select! {
            Ok(()) = objects.changed() => driver.observe(),
            Ok(()) = inventory.changed() => driver.observe(),
            Ok(()) = cache.changed() => driver.observe(),
            Some((slot, input)) = next_input => if matches!(input, Input::Registration) {
                driver.observe();
            } else {
                driver.slots[&slot].apply(input, &mut driver.state, Now::read());
                driver.wake_at.remove(&slot);
            },
            Some((slot, write, outcome)) = driver.writing.next() => {
                driver.state.wrote(slot, &write, outcome, Now::read());
                driver.wake_at.remove(&slot);
            }
            Some(Err(error)) = driver.tasks.join_next() => bail!(error),
            () = sleep(idle) => {}
        }
    }
}

impl Driver {
    /// Starts each slot when it first has a device or a `Gpu`, and shows the state every slot.
    fn observe(&mut self) {
        let node = &self.node;
        (node.resident_ids).advertise_disk(&node.cache.usage.borrow().models);
        // A slot that has only a Gpu object runs too, to mark that object Unhealthy or to delete it.
        let mut wanted = node.objects.slots();
        wanted.extend(node.inventory.borrow().occupied_slots());
        if self.slots.is_empty() && !wanted.is_empty() {
            for tier in [Tier::Gpu, Tier::Host, Tier::Disk] {
                let ids = node.resident_ids.subscribe(tier);
                let endpoint = Endpoint::new(ResidentModels(tier), &node.plugins_dir, ids);
                self.tasks.spawn(endpoint.run());
            }
        }
        for slot in wanted {
            let start = || SlotIo::start(node.clone(), slot, &mut self.tasks);
            self.slots.entry(slot).or_insert_with(start);
        }
        let views = self.slots.iter().map(|(&slot, io)| (slot, io.view()));
        (self.state).observe(views, &node.objects.tasks(), Now::read());
        self.wake_at.clear();
    }

    /// Returns how long it is until the next slot is due.
    fn serve_due_slots(&mut self) -> Duration {
        let now = Now::read();
        self.wake_at.retain(|_, time| *time > now.instant);
        for slot in self.slots.keys().copied().collect::<Vec<_>>() {
            if !self.wake_at.contains_key(&slot) {
                self.serve(slot, now);
            }
        }
        (self.wake_at.values().min()).map_or(MAX_SLEEP, |&time| time - now.instant)
    }

    /// Serves the slot together with its worker's other slots.
    fn serve(&mut self, slot: u32, now: Now) {
        self.state.advance(slot, now);
        let members = self.state.members(slot).to_vec();
        for (_, io) in self.slots.iter_mut().filter(|it| members.contains(it.0)) {
            io.act(&mut self.state, now);
        }
        while let Some((member, write)) = self.state.next_write(slot, now) {
            let client = self.node.client.clone();
            let writing = async move {
                let outcome = client.write(member, &write).await;
                (member, write, outcome)
            };
            (self.writing).push(Box::pin(
                writing.instrument(self.slots[&member].span.clone()),
            ));
        }
        let latest = now.instant + MAX_SLEEP;
        let wake_at = (self.state.next_deadline(slot, now)).map_or(latest, |it| it.min(latest));
        self.wake_at.extend(members.iter().map(|&it| (it, wake_at)));
    }
}
