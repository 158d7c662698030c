//! Keeps the inventory up to date: it looks at the GPUs now and then, and listens in between.
//!
//! It has a thread of its own, so that a hung driver stalls nothing else.

use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nvml_wrapper::Nvml;
use tokio::sync::watch;
use tracing::{info, warn};

use crate::health::{Alarm, Cause};
use crate::inventory::Inventory;
use crate::nvml::{self, Card, Event, Listener, Unreadable};
use crate::sightings::{Look, Sightings};
use crate::slot_record::SlotRecord;

const LOOK_INTERVAL: Duration = Duration::from_secs(5);
/// An event brings the next look forward to this long after the last, since one XID can hide
/// another, and a GPU that has fallen off the bus is best named by a look.
const LEAST_LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// Returns once it is sure of what there is.
pub async fn start(
    slot_record: PathBuf,
    ignored_xids: Vec<u64>,
) -> anyhow::Result<watch::Receiver<Inventory>> {
    let (latest, mut inventory) = watch::channel(Inventory::cpu(0));
    let mut lookout = Lookout {
        slot_record,
        ignored_xids,
        latest,
        sightings: Sightings::default(),
        said: None,
    };
    thread::Builder::new().name("nvml".into()).spawn(move || {
        loop {
            let error = match nvml::open() {
                Ok(nvml) => lookout.keep_watch(&nvml),
                Err(error) => error.into(),
            };
            let failed = Look {
                problems: vec![format!("{error:#}")],
                ..Look::default()
            };
            lookout.publish(failed, Instant::now());
            thread::sleep(LOOK_INTERVAL);
        }
    })?;
    inventory.changed().await?;
    Ok(inventory)
}

struct Lookout {
    slot_record: PathBuf,
    ignored_xids: Vec<u64>,
    latest: watch::Sender<Inventory>,
    sightings: Sightings,
    /// The GPUs and the problems that were last logged.
    said: Option<(Vec<String>, Vec<String>)>,
}

impl Lookout {
    /// Goes on until a look fails as a whole.
    fn keep_watch(&mut self, nvml: &Nvml) -> anyhow::Error {
        let mut listener = Listener::new(nvml, &[]);
        let (mut heeded, mut is_sound) = (Vec::new(), true);
        loop {
            let began = Instant::now();
            let look = match self.look(nvml) {
                Ok(look) => look,
                Err(error) => return error,
            };
            // Before the GPUs are offered, so that no job's fault goes unheard.
            let uuids = uuids(&look);
            if uuids != heeded || !is_sound || listener.is_incomplete() {
                listener = Listener::new(nvml, &uuids);
                for (uuid, cause) in listener.refused.iter().filter(|_| uuids != heeded) {
                    warn!(uuid, "the GPU's XIDs will go unheard: {cause}");
                }
                heeded = uuids;
            }
            self.publish(look, began);
            is_sound = self.listen(&listener);
        }
    }

    fn look(&self, nvml: &Nvml) -> anyhow::Result<Look> {
        let scan = nvml::scan(nvml)?;
        let uuids: Vec<_> = scan.cards.iter().map(|card| card.uuid.as_str()).collect();
        let slots = SlotRecord::assign(&self.slot_record, &uuids)?;
        Ok(Look {
            cards: slots.into_iter().zip(scan.cards).collect(),
            lost: (scan.unreadable.iter().filter_map(Unreadable::lost_index)).collect(),
            problems: scan.unreadable.iter().map(ToString::to_string).collect(),
        })
    }

    fn publish(&mut self, look: Look, read_at: Instant) {
        let news = Some((uuids(&look), look.problems.clone()));
        if news != self.said {
            log(&look);
            self.said = news;
        }
        self.raise(Cause::Lost, |card| look.lost.contains(&card.index));
        if let Some(cards) = self.sightings.record(&look) {
            let mut inventory = Inventory::gpus(cards, look.problems.into_iter().next());
            inventory.read_at = read_at;
            inventory.alarms.clone_from(&self.latest.borrow().alarms);
            self.latest.send_replace(inventory);
        }
    }

    /// Returns when the next look is due, and says whether the listener still works.
    fn listen(&self, listener: &Listener) -> bool {
        let began = Instant::now();
        let mut interval = LOOK_INTERVAL;
        while let Some(patience) = interval.checked_sub(began.elapsed()) {
            let (uuid, event) = match listener.wait(patience) {
                Ok(None) => continue,
                Ok(Some(heard)) => heard,
                Err(error) => {
                    warn!("cannot wait for the GPUs' events: {error}");
                    thread::sleep(LEAST_LOOK_INTERVAL.saturating_sub(began.elapsed()));
                    return false;
                }
            };
            let is_source = |card: &Card| card.uuid == uuid;
            match event {
                Event::Xid(xid) if !self.ignored_xids.contains(&xid) => {
                    self.raise(Cause::Xid(xid), is_source);
                }
                Event::UncorrectableEcc => self.raise(Cause::Ecc, is_source),
                // Only the first since the last look, so that a storm cannot flood the log.
                Event::Xid(xid) if interval == LOOK_INTERVAL => info!(uuid, "ignoring XID {xid}"),
                Event::Xid(_) => {}
            }
            interval = LEAST_LOOK_INTERVAL;
        }
        true
    }

    fn raise(&self, cause: Cause, is_source: impl Fn(&Card) -> bool) {
        let time = Timestamp::now();
        self.latest.send_if_modified(|inventory| {
            let sources = inventory.cards().filter(|(_, card)| is_source(card));
            let alarm = |card: &Card| Alarm {
                uuid: card.uuid.clone(),
                cause,
                time,
            };
            let alarms: Vec<_> = sources.map(|(slot, card)| (slot, alarm(card))).collect();
            let is_news = !alarms.is_empty();
            inventory.alarms.extend(alarms);
            is_news
        });
    }
}

fn uuids(look: &Look) -> Vec<String> {
    look.cards.values().map(|card| card.uuid.clone()).collect()
}

fn log(look: &Look) {
    for problem in &look.problems {
        warn!("{problem}");
    }
    for (slot, card) in &look.cards {
        info!(
            slot,
            uuid = card.uuid,
            product = card.product,
            "found a GPU"
        );
    }
    if look.cards.is_empty() {
        warn!("found no GPU; looking again every {LOOK_INTERVAL:?}");
    }
}
