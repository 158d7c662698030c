//! What is in each of the node's slots.

use std::collections::BTreeMap;
use std::time::Instant;

use warmset_crds::GpuStatus;
use warmset_wire::Device;

use crate::health::Alarms;
use crate::nvml::Card;

/// What one slot holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Occupant {
    Cpu,
    Gpu(Card),
    /// The node offers GPUs, but has none in this slot, for the given reason.
    Missing(String),
    /// The slot is past the last CPU slot, or its GPU is not selected.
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

    pub fn card(&self) -> Option<&Card> {
        match self {
            Self::Gpu(card) => Some(card),
            _ => None,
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
    /// When the latest poll began.
    pub polled_at: Instant,
    pub alarms: Alarms,
}

impl Inventory {
    pub fn cpu(slots: u32) -> Self {
        Self {
            occupied: (0..slots).map(|slot| (slot, Occupant::Cpu)).collect(),
            elsewhere: Occupant::Unused,
            polled_at: Instant::now(),
            alarms: BTreeMap::new(),
        }
    }

    /// Replaces the devices with these GPUs, and keeps the alarms. `problem` explains any other slot.
    pub fn set_gpus(&mut self, cards: BTreeMap<u32, Card>, problem: Option<&str>) {
        let occupied = (cards.into_iter()).map(|(slot, card)| (slot, Occupant::Gpu(card)));
        self.occupied = occupied.collect();
        let why = problem.unwrap_or("the NVIDIA driver no longer lists this GPU");
        self.elsewhere = Occupant::Missing(why.to_owned());
    }

    pub fn offer_only(&mut self, is_ours: impl Fn(&Card) -> bool) {
        for occupant in self.occupied.values_mut() {
            if occupant.card().is_some_and(|card| !is_ours(card)) {
                *occupant = Occupant::Unused;
            }
        }
    }

    pub fn occupied_slots(&self) -> impl Iterator<Item = u32> {
        let in_use = (self.occupied.iter()).filter(|(_, occupant)| **occupant != Occupant::Unused);
        in_use.map(|(&slot, _)| slot)
    }

    pub fn cards(&self) -> impl Iterator<Item = (u32, &Card)> {
        (self.occupied.iter()).filter_map(|(&slot, occupant)| Some((slot, occupant.card()?)))
    }

    pub fn occupant(&self, slot: u32) -> &Occupant {
        self.occupied.get(&slot).unwrap_or(&self.elsewhere)
    }
}
