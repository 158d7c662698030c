//! What is in each of the node's slots.

use std::collections::BTreeMap;
use std::time::Instant;

use warmset_crds::{Allocation, GpuStatus, Holder, Withheld};
use warmset_wire::Device;

use crate::health::Alarms;
use crate::nvml::{Card, Skipped};

/// What one slot holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Occupant {
    Cpu,
    Gpu(Card),
    /// The node offers GPUs, but has none in this slot, for the given reason.
    Missing(String),
    /// The slot is past the last CPU slot, or its GPU is skipped or not selected.
    Unused,
}

impl Occupant {
    /// Whether a `Gpu` with this status stands for this occupant, and not for an earlier one or
    /// for another mode.
    pub fn is_described_by(&self, status: Option<&GpuStatus>, mode: Allocation) -> bool {
        let uuid = status.and_then(|status| status.uuid.as_ref());
        match self {
            Self::Cpu => uuid.is_none(),
            Self::Gpu(card) => status.is_none_or(|status| {
                uuid == Some(&card.uuid) && status.allocation.unwrap_or_default() == mode
            }),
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

/// How a device is allocated, and to whom. With exclusive allocation it has the default values.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuAllocation {
    pub mode: Allocation,
    /// The pod that kubelet last showed on the GPU.
    pub allocated_to: Option<Holder>,
    /// Whether that pod is one of Warmset's placeholders, which never open their GPU.
    pub is_placeholder: bool,
    pub withheld: Option<Withheld>,
    /// Whether kubelet has stopped answering, so that any pod may have the GPU by now.
    pub is_stale: bool,
}

#[derive(Clone, Debug)]
pub struct Inventory {
    occupied: BTreeMap<u32, Occupant>,
    /// What every other slot holds.
    elsewhere: Occupant,
    /// When the latest poll began.
    pub polled_at: Instant,
    pub alarms: Alarms,
    pub skipped: Vec<Skipped>,
    pub mode: Allocation,
    /// By slot, unless the mode is Exclusive.
    pub(super) allocations: BTreeMap<u32, GpuAllocation>,
}

impl Inventory {
    pub fn cpu(slots: u32) -> Self {
        Self {
            occupied: (0..slots).map(|slot| (slot, Occupant::Cpu)).collect(),
            elsewhere: Occupant::Unused,
            polled_at: Instant::now(),
            alarms: BTreeMap::new(),
            skipped: Vec::new(),
            mode: Allocation::Exclusive,
            allocations: BTreeMap::new(),
        }
    }

    /// Replaces the devices with these GPUs, and keeps the alarms. `problem` explains any other slot.
    pub fn set_gpus(&mut self, cards: BTreeMap<u32, Card>, problem: Option<&str>) {
        let occupied = (cards.into_iter()).map(|(slot, card)| (slot, Occupant::Gpu(card)));
        self.occupied = occupied.collect();
        let why = problem.unwrap_or("the NVIDIA driver no longer lists this GPU");
        self.elsewhere = Occupant::Missing(why.to_owned());
    }

    /// Their slots are unused, not missing, so that a GPU that enters MIG mode raises no alarm.
    pub fn set_skipped(&mut self, skipped: &BTreeMap<u32, Skipped>) {
        (self.occupied).extend(skipped.keys().map(|&slot| (slot, Occupant::Unused)));
        self.skipped = skipped.values().cloned().collect();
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

    /// The slots of the offered GPUs that this one reaches over `NVLink`.
    pub fn nvlink_peers(&self, slot: u32) -> Vec<u32> {
        let own = self.occupant(slot).card();
        let is_peer = |card: &Card| own.is_some_and(|own| own.nvlink_peers.contains(&card.uuid));
        let peers = self.cards().filter(|(_, card)| is_peer(card));
        peers.map(|(slot, _)| slot).collect()
    }

    pub fn allocation(&self, slot: u32) -> GpuAllocation {
        let never_found = || GpuAllocation {
            mode: self.mode,
            withheld: (self.mode != Allocation::Exclusive).then_some(Withheld::NotAllocatable),
            ..GpuAllocation::default()
        };
        (self.allocations.get(&slot).cloned()).unwrap_or_else(never_found)
    }

    /// Whether both offer the same devices in the same way.
    pub(super) fn has_same_offer(&self, other: &Self) -> bool {
        (&self.occupied, self.mode, &self.allocations)
            == (&other.occupied, other.mode, &other.allocations)
    }

    pub fn occupant(&self, slot: u32) -> &Occupant {
        self.occupied.get(&slot).unwrap_or(&self.elsewhere)
    }
}
