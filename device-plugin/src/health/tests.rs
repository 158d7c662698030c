use std::fs;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::sleep;

use super::checks::Cause;
use super::faults::{DEVICE_MISSING, Faults, REPEATED_FAILURES};
use super::options::parse_xids;
use super::record::{FaultRecord, boot_time};
use super::xid;
use crate::fixtures::timeouts;

fn load(path: &Path) -> FaultRecord {
    FaultRecord::load(path.to_owned(), ["GPU-a"].into_iter(), boot_time())
}

fn reason(record: &FaultRecord) -> Option<&'static str> {
    Some(record.get("GPU-a").outage(timeouts())?.reason)
}

#[tokio::test]
async fn a_fault_is_read_back_and_a_clean_device_is_not_written() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("faults.json");
    let record = load(&path);
    tokio::spawn(record.keep_saved());
    record.set("GPU-b", &Faults::default());

    let mut faults = record.get("GPU-a");
    faults.raise(Cause::Xid(79), Timestamp::now());
    record.set("GPU-a", &faults);
    while !path.exists() {
        sleep(Duration::from_millis(10)).await;
    }
    assert_eq!(load(&path).get("GPU-a"), faults);
    assert!(!fs::read_to_string(path).unwrap().contains("GPU-b"));
}

/// Nodes keep this file across upgrades.
#[test]
fn a_record_of_version_1_keeps_its_spelling() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("faults.json");
    let time = "2030-01-01T00:00:00Z";
    let faults = serde_json::json!({
        "hardware": {"cause": {"xid": 79}, "first": time, "latest": time, "probeFailure": "no"},
        "recovered": time,
        "relapses": 1,
        "eccErrors": 2,
        "failures": [{"reason": "DeviceError", "time": time}],
        "ooms": [{
            "namespace": "a", "model": "b", "footprintBytes": 3,
            "time": "2030-01-01T00:00:00.001000Z",
        }],
        "countedTasks": ["uid"],
        "clearedBefore": time,
    });
    let stored = serde_json::json!({"version": 1, "devices": {"GPU-a": faults}});
    fs::write(&path, stored.to_string()).unwrap();
    assert_eq!(serde_json::json!(load(&path).get("GPU-a")), faults);
}

#[test]
fn a_record_that_cannot_be_read_sends_each_gpu_to_a_probe() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("faults.json");
    assert_eq!(reason(&load(&path)), None);
    for text in ["", "{", r#"{"version":2,"devices":{}}"#] {
        fs::write(&path, text).unwrap();
        assert_eq!(reason(&load(&path)), Some("FaultRecordUnreadable"));
    }
}

#[test]
fn a_recorded_fault_that_needs_a_reset_is_probed_only_after_a_reboot() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("faults.json");
    let is_probed = |time: Timestamp| {
        let fault = serde_json::json!({"cause": {"xid": 119}, "first": time, "latest": time});
        let stored = serde_json::json!({"version": 1, "devices": {"GPU-a": {"hardware": fault}}});
        fs::write(&path, stored.to_string()).unwrap();
        load(&path).get("GPU-a").probe_from(timeouts()).is_some()
    };
    assert!(!is_probed(Timestamp::now()));
    assert!(is_probed(boot_time() - Duration::from_mins(1)));
}

#[test]
fn the_default_xids_follow_nvidias_catalogue_in_the_chart_too() {
    let ignored = parse_xids(xid::DEFAULT_IGNORED).unwrap();
    assert!([63, 92, 94, 121].iter().all(|xid| ignored.contains(xid)));
    assert!([95, 109, 119, 120].into_iter().all(xid::needs_reset));
    assert!(!ignored.into_iter().any(xid::needs_reset));

    let values = include_str!("../../../charts/warmset/values.yaml");
    let values: String = values.split_whitespace().collect();
    assert!(values.contains(&format!("ignoredXids:[{}]", xid::DEFAULT_IGNORED)));
}

#[test]
fn the_list_of_ignored_xids_may_be_empty_but_not_malformed() {
    assert_eq!(parse_xids(""), Ok(vec![]));
    assert_eq!(parse_xids("13,31"), Ok(vec![13, 31]));
    assert!(parse_xids("13,all").is_err());
}

#[test]
fn the_manual_has_a_row_for_each_reason() {
    let manual = include_str!("../../../docs/troubleshooting.md");
    let causes = [
        Cause::Xid(48),
        Cause::Ecc,
        Cause::Lost,
        Cause::UnreadableRecord,
    ];
    for reason in causes
        .map(Cause::reason)
        .iter()
        .chain(&[REPEATED_FAILURES, DEVICE_MISSING])
    {
        assert!(manual.contains(&format!("\n| `{reason}` |")), "{reason}");
    }
}
