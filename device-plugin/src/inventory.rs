//! What is in each of the node's slots, kept up to date.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use tokio::sync::watch;
use tracing::{info, warn};
use warmset_crds::GpuStatus;
use warmset_wire::Device;

use crate::nvml::{Card, Driver, Unreadable};
use crate::sightings::{Look, Sightings};
use crate::slot_record::SlotRecord;

const SCAN_INTERVAL: Duration = Duration::from_secs(5);

/// What one slot holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Occupant {
    Cpu,
    Gpu(Card),
    /// The node looks for GPUs and has none in this slot, for this reason.
    Missing(String),
    /// The node offers CPU slots, and this is not one of them.
    Unused,
}

impl Occupant {
    /// Whether a `Gpu` with this status stands for this occupant, and not for an earlier one.
    pub fn is_described_by(&self, status: Option<&GpuStatus>) -> bool {
        let uuid = status.and_then(|status| status.uuid.as_ref());
        match self {
            Self::Cpu => uuid.is_none(),
            Self::Gpu(card) => status.is_none() || uuid == Some(&card.uuid),
            Self::Missing(_) => uuid.is_some(),
            Self::Unused => false,
        }
    }

    /// The device that a worker in this slot uses.
    pub fn device(&self) -> Option<Device> {
        match self {
            Self::Cpu => Some(Device::Cpu),
            Self::Gpu(card) => Some(Device::Gpu {
                uuid: card.uuid.clone(),
            }),
            Self::Missing(_) | Self::Unused => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Inventory {
    occupied: BTreeMap<u32, Occupant>,
    /// What every other slot holds.
    elsewhere: Occupant,
}

impl Inventory {
    pub fn cpu(slots: u32) -> Self {
        Self {
            occupied: (0..slots).map(|slot| (slot, Occupant::Cpu)).collect(),
            elsewhere: Occupant::Unused,
        }
    }

    pub fn gpus(cards: BTreeMap<u32, Card>, problem: Option<String>) -> Self {
        let occupied = (cards.into_iter()).map(|(slot, card)| (slot, Occupant::Gpu(card)));
        let why =
            problem.unwrap_or_else(|| "the NVIDIA driver no longer lists this GPU".to_owned());
        Self {
            occupied: occupied.collect(),
            elsewhere: Occupant::Missing(why),
        }
    }

    pub fn occupied_slots(&self) -> impl Iterator<Item = u32> {
        self.occupied.keys().copied()
    }

    pub fn occupant(&self, slot: u32) -> &Occupant {
        self.occupied.get(&slot).unwrap_or(&self.elsewhere)
    }
}

/// Looks for GPUs now and then, on a thread of its own so that a hung driver stalls nothing else.
/// It returns once it is sure of what there is.
pub async fn watch_gpus(record: PathBuf) -> anyhow::Result<watch::Receiver<Inventory>> {
    let (latest, mut inventory) = watch::channel(Inventory::cpu(0));
    thread::Builder::new().name("nvml".into()).spawn(move || {
        let mut driver = Driver::default();
        let mut sightings = Sightings::default();
        let mut said = None;
        while !latest.is_closed() {
            let look = look(&mut driver, &record).unwrap_or_else(|error| Look {
                problems: vec![format!("{error:#}")],
                ..Look::default()
            });

            let uuids: Vec<_> = look.cards.values().map(|card| card.uuid.clone()).collect();
            let news = Some((uuids, look.problems.clone()));
            if news != said {
                log(&look);
                said = news;
            }

            if let Some(cards) = sightings.record(&look) {
                latest.send_replace(Inventory::gpus(cards, look.problems.into_iter().next()));
            }
            thread::sleep(SCAN_INTERVAL);
        }
    })?;
    inventory.changed().await?;
    Ok(inventory)
}

fn look(driver: &mut Driver, record: &Path) -> anyhow::Result<Look> {
    let scan = driver.scan()?;
    let uuids: Vec<_> = scan.cards.iter().map(|card| card.uuid.as_str()).collect();
    let slots = SlotRecord::assign(record, &uuids)?;
    Ok(Look {
        cards: slots.into_iter().zip(scan.cards).collect(),
        lost: (scan.unreadable.iter().filter_map(Unreadable::lost_index)).collect(),
        problems: scan.unreadable.iter().map(ToString::to_string).collect(),
    })
}

fn log(
    Look {
        cards, problems, ..
    }: &Look,
) {
    for problem in problems {
        warn!("{problem}");
    }
    for (slot, card) in cards {
        info!(
            slot,
            uuid = card.uuid,
            product = card.product,
            "found a GPU"
        );
    }
    if cards.is_empty() {
        warn!("found no GPU; looking again every {SCAN_INTERVAL:?}");
    }
}
