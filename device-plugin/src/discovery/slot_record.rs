//! Which GPU has which slot, kept on disk because NVML's order may change at a reboot.

use std::path::Path;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::state_dir::record;

const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotRecord {
    /// The UUID that each slot last held, from slot 0 up.
    #[serde(default)]
    slots: Vec<String>,
}

impl SlotRecord {
    /// The slot of each of `uuids`. The record at `path` is on disk before any of them is used.
    pub fn assign(path: &Path, uuids: &[&str]) -> anyhow::Result<Vec<u32>> {
        let before: Self = record::load(path, VERSION).with_context(|| {
            let path = path.display();
            format!("cannot read {path} (delete it to number the GPUs again)")
        })?;
        let mut record = before.clone();
        let slots = uuids.iter().map(|uuid| record.slot_for(uuid, uuids));
        let slots = slots.map(u32::try_from).collect::<Result<_, _>>()?;
        if record != before {
            record::save(path, VERSION, &record)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(slots)
    }

    /// A new GPU takes the place of one that has gone, so that a replaced card, or a virtual machine
    /// that wakes with other cards, keeps the node's names.
    fn slot_for(&mut self, uuid: &str, present: &[&str]) -> usize {
        if let Some(slot) = self.slots.iter().position(|known| known == uuid) {
            return slot;
        }
        let vacant = (self.slots.iter()).position(|known| !present.contains(&known.as_str()));
        if let Some(slot) = vacant {
            uuid.clone_into(&mut self.slots[slot]);
            return slot;
        }
        self.slots.push(uuid.to_owned());
        self.slots.len() - 1
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// The slots of the last of `boots`, each of which lists the UUIDs in NVML's order.
    fn slots_after(boots: &[&[&str]]) -> Vec<u32> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("slots.json");
        let slots = boots.iter().map(|uuids| SlotRecord::assign(&path, uuids));
        slots.collect::<Result<Vec<_>, _>>().unwrap().pop().unwrap()
    }

    #[test]
    fn a_gpu_keeps_its_slot_when_the_order_changes() {
        assert_eq!(slots_after(&[&["a", "b"]]), [0, 1]);
        assert_eq!(slots_after(&[&["a", "b"], &["b", "a"]]), [1, 0]);
    }

    #[test]
    fn a_gpu_that_was_away_comes_back_to_its_slot() {
        assert_eq!(slots_after(&[&["a", "b"], &["b"]]), [1]);
        assert_eq!(slots_after(&[&["a", "b"], &[], &["b", "a"]]), [1, 0]);
    }

    #[test]
    fn a_new_gpu_replaces_one_that_has_gone_or_else_comes_last() {
        assert_eq!(slots_after(&[&["a", "b"], &["c", "d", "a"]]), [1, 2, 0]);
    }

    #[test]
    fn a_record_that_cannot_be_used_is_named_and_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("slots.json");
        for (text, cause) in [(r#"{"version":2}"#, "has version 2"), ("{", "EOF")] {
            fs::write(&path, text).unwrap();
            let error = format!("{:#}", SlotRecord::assign(&path, &["a"]).unwrap_err());
            assert!(
                error.contains("slots.json") && error.contains(cause),
                "{error}"
            );
            assert_eq!(fs::read_to_string(&path).unwrap(), text);
        }
    }
}
