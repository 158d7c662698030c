//! Tests that open the state folder which the first release wrote.

use std::fs;

use jiff::Timestamp;
use serde_json::{Value, json};
use warmset_core::Tier;
use warmset_test_releases::{MODEL, MODEL_COMMIT, path, restore};

use crate::discovery::slot_record::SlotRecord;
use crate::fixtures::{state_dir, timeouts};
use crate::health::FaultRecord;
use crate::model_cache::Disk;

const GPUS: [&str; 3] = [
    "GPU-00000000-0000-0000-0000-000000000001",
    "GPU-00000000-0000-0000-0000-000000000002",
    "GPU-00000000-0000-0000-0000-000000000003",
];

#[test]
fn each_gpu_keeps_its_stored_slot_and_its_stored_fault() {
    let (folder, state_dir) = state_dir();
    restore("node", folder.path());

    let reordered = [GPUS[2], GPUS[0], GPUS[1]];
    let slots = SlotRecord::assign(&state_dir.slot_record(), &reordered);
    assert_eq!(slots.unwrap(), [2, 0, 1]);

    let boot_time = Timestamp::UNIX_EPOCH;
    let record = FaultRecord::load(state_dir.fault_record(), GPUS.into_iter(), boot_time);
    let takes_work = GPUS.map(|gpu| record.get(gpu).takes_work());
    assert_eq!(takes_work, [true, false, true]);
    let outage = record.get(GPUS[1]).outage(timeouts()).unwrap();
    assert!(outage.message.contains("XID 79"), "{outage:?}");
    let stored = fs::read(path("node/faults.json")).unwrap();
    let stored: Value = serde_json::from_slice(&stored).unwrap();
    assert_eq!(json!(record.get(GPUS[1])), stored["devices"][GPUS[1]]);
}

#[test]
fn the_stored_cache_lists_its_model() {
    let (folder, state_dir) = state_dir();
    restore("node", folder.path());
    let disk = Disk {
        state_dir,
        budget_bytes: u64::MAX,
        min_free_percent: 0,
    };

    let [model] = disk.trim().models.to_vec().try_into().unwrap();
    assert_eq!(model.uri.to_string(), MODEL);
    assert_eq!((&*model.revision, model.tier), (MODEL_COMMIT, Tier::Disk));
    assert_eq!(model.namespace.as_deref(), Some("team"));
}
