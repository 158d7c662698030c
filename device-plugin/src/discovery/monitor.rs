//! The device monitor keeps the inventory up to date. It polls NVML, and waits for the driver's
//! events between polls.
//!
//! It has a thread of its own, so that a hung driver stalls nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::identity;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{iter, thread};

use jiff::Timestamp;
use nvml_wrapper::Nvml;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::{info, warn};

use super::inventory::Inventory;
use super::presence::{Poll, Presence};
use super::slot_record::SlotRecord;
use crate::health::{Alarm, Cause, check_event};
use crate::nvml::{self, Card, Event, Listener};

const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// After an event, the next poll comes this soon after the last. One XID can hide another, and only
/// a poll shows reliably that a GPU has fallen off the bus.
const MIN_POLL_INTERVAL: Duration = Duration::from_secs(1);
const DRIVER_TIMEOUT_SECONDS: u32 = 60;
const MAX_DRAINED_EVENTS: usize = 1000;

/// Returns once it knows which GPUs are present, or the driver has timed out.
pub async fn start(
    slot_record: PathBuf,
    ignored_xids: Vec<u64>,
) -> anyhow::Result<watch::Receiver<Inventory>> {
    let (latest, mut inventory) = watch::channel(Inventory::cpu(0));
    tokio::spawn(detect_hung_driver(latest.clone()));
    let mut monitor = Monitor {
        slot_record,
        ignored_xids,
        latest,
        presence: Presence::default(),
        logged: None,
    };
    thread::Builder::new().name("nvml".into()).spawn(move || {
        loop {
            let error = nvml::open().map_or_else(identity, |nvml| monitor.run(&nvml));
            let failed = Poll {
                problems: vec![format!("{error:#}")],
                ..Poll::default()
            };
            monitor.publish(&failed, Instant::now());
            thread::sleep(POLL_INTERVAL);
        }
    })?;
    inventory.changed().await?;
    Ok(inventory)
}

struct Monitor {
    slot_record: PathBuf,
    ignored_xids: Vec<u64>,
    latest: watch::Sender<Inventory>,
    presence: Presence,
    /// The GPUs and the problems that were last logged.
    logged: Option<(Vec<String>, Vec<String>)>,
}

impl Monitor {
    /// Runs until a whole poll fails.
    fn run(&mut self, nvml: &Nvml) -> anyhow::Error {
        let mut listener = Listener::new(nvml, &[]);
        let (mut registered, mut is_listening) = (BTreeSet::new(), true);
        loop {
            let began = Instant::now();
            let poll = match self.poll(nvml) {
                Ok(poll) => poll,
                Err(error) => {
                    self.drain(&listener);
                    return error;
                }
            };
            // A GPU is registered for events before it is offered, and for as long as it is present.
            let mut wanted = BTreeSet::from_iter(uuids(&poll));
            wanted.extend(self.present(|card| !poll.lost.contains(&card.index)));
            if wanted != registered || !is_listening || listener.is_incomplete() {
                let new = Listener::new(nvml, &Vec::from_iter(wanted.clone()));
                for (uuid, cause) in (new.refused.iter()).filter(|it| !registered.contains(&it.0)) {
                    warn!(uuid, "the GPU's XIDs cannot be monitored: {cause}");
                }
                self.drain(&listener);
                (listener, registered) = (new, wanted);
            }
            self.publish(&poll, began);
            is_listening = self.listen(&listener);
        }
    }

    /// The UUIDs of the matching GPUs in the inventory.
    fn present(&self, is_wanted: impl Fn(&Card) -> bool) -> Vec<String> {
        let inventory = self.latest.borrow();
        let cards = inventory.cards().filter(|(_, card)| is_wanted(card));
        cards.map(|(_, card)| card.uuid.clone()).collect()
    }

    fn poll(&self, nvml: &Nvml) -> anyhow::Result<Poll> {
        let scan = nvml::scan(nvml)?;
        let uuids: Vec<_> = scan.cards.iter().map(|card| card.uuid.as_str()).collect();
        let slots = SlotRecord::assign(&self.slot_record, &uuids)?;
        Ok(Poll {
            cards: slots.into_iter().zip(scan.cards).collect(),
            lost: scan.lost,
            problems: scan.problems,
        })
    }

    fn publish(&mut self, poll: &Poll, polled_at: Instant) {
        let summary = Some((uuids(poll), poll.problems.clone()));
        if summary != self.logged {
            log(poll);
            self.logged = summary;
        }
        for uuid in self.present(|card| poll.lost.contains(&card.index)) {
            self.raise(&uuid, Cause::Lost);
        }
        if let Some(cards) = self.presence.record(poll) {
            self.latest.send_modify(|inventory| {
                inventory.set_gpus(cards, poll.problems.first().map(String::as_str));
                inventory.polled_at = polled_at;
            });
        }
    }

    /// Handles events until the next poll is due. Returns whether the listener still works.
    fn listen(&self, listener: &Listener) -> bool {
        let began = Instant::now();
        let mut interval = POLL_INTERVAL;
        while let Some(remaining) = interval.checked_sub(began.elapsed()) {
            let (uuid, event) = match listener.wait(remaining) {
                Ok(None) => continue,
                Ok(Some(event)) => event,
                Err(error) => {
                    warn!("cannot wait for the GPUs' events: {error}");
                    thread::sleep(MIN_POLL_INTERVAL.saturating_sub(began.elapsed()));
                    return false;
                }
            };
            // Only the first event after each poll is logged, so that a storm cannot flood the log.
            if self.handle(uuid, event).is_none() && interval == POLL_INTERVAL {
                info!(uuid, "ignoring {event:?}");
            }
            interval = MIN_POLL_INTERVAL;
        }
        true
    }

    /// Handles the events that are queued in a listener that is about to be dropped.
    fn drain(&self, listener: &Listener) {
        let queued = iter::from_fn(|| listener.wait(Duration::ZERO).ok().flatten());
        for (uuid, event) in queued.take(MAX_DRAINED_EVENTS) {
            self.handle(uuid, event);
        }
    }

    fn handle(&self, uuid: &str, event: Event) -> Option<Cause> {
        check_event(event, &self.ignored_xids).inspect(|&cause| self.raise(uuid, cause))
    }

    fn raise(&self, uuid: &str, cause: Cause) {
        let time = Timestamp::now();
        let alarm = Alarm { cause, time };
        self.latest.send_if_modified(|inventory| {
            (inventory.alarms).insert(alarm.key(uuid), alarm);
            // An alarm for any other GPU waits in the inventory until that GPU is present.
            inventory.cards().any(|(_, card)| card.uuid == uuid)
        });
    }
}

/// While the driver is hung, no GPU is known to work. So all are missing until it answers again.
async fn detect_hung_driver(latest: watch::Sender<Inventory>) {
    let mut updates = latest.subscribe();
    loop {
        // Counting single seconds means that a pause of the whole process is not blamed on the driver.
        let mut seconds = 0;
        while seconds < DRIVER_TIMEOUT_SECONDS {
            let update = timeout(Duration::from_secs(1), updates.changed()).await;
            seconds = if update.is_ok() { 0 } else { seconds + 1 };
        }
        let why = format!("the NVIDIA driver has not answered for {seconds} s or more");
        warn!("{why}");
        latest.send_modify(|inventory| inventory.set_gpus(BTreeMap::new(), Some(&why)));
    }
}

fn uuids(poll: &Poll) -> Vec<String> {
    poll.cards.values().map(|card| card.uuid.clone()).collect()
}

fn log(poll: &Poll) {
    for problem in &poll.problems {
        warn!("{problem}");
    }
    for (slot, Card { uuid, product, .. }) in &poll.cards {
        info!(slot, uuid, product, "found a GPU");
    }
    if poll.cards.is_empty() {
        warn!("found no GPU; polling again every {POLL_INTERVAL:?}");
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;
    use crate::discovery::inventory::Occupant;
    use crate::fixtures::{card, inventory};

    #[tokio::test(start_paused = true)]
    async fn gpus_are_missing_once_the_driver_has_been_silent_for_a_minute() {
        let reading = || inventory([card("GPU-a")]);
        let (latest, inventory) = watch::channel(reading());
        tokio::spawn(detect_hung_driver(latest.clone()));
        for _ in 0..3 {
            latest.send_replace(reading());
            sleep(Duration::from_secs(58)).await;
            assert_eq!(inventory.borrow().cards().count(), 1);
        }
        sleep(Duration::from_secs(4)).await;
        let occupant = inventory.borrow().occupant(0).clone();
        assert!(matches!(occupant, Occupant::Missing(why) if why.contains("has not answered")));
    }
}
