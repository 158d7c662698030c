use std::process::Command;

use serde_json::{Value, json};
use warmset_mocks::nvml::{self, Gpu, Memory};

use crate::{Run, run};

/// With no `gpus`, the library is there and the driver is not loaded.
fn discover(gpus: Option<&[Gpu]>, arguments: &[&str]) -> Run {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join(nvml::CONFIG_FILE);
    if let Some(gpus) = gpus {
        nvml::write_config(&config, gpus).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_warmset-device-plugin"));
    (command.arg("discover").args(arguments))
        .env("LD_LIBRARY_PATH", warmset_mocks::library_dir())
        .env(nvml::CONFIG_VARIABLE, config);
    run(&mut command)
}

fn big_gpu() -> Gpu {
    Gpu {
        product: "Big GPU 80GB".to_owned(),
        total_bytes: 80 << 30,
        used_bytes: 1 << 30,
        compute_capability: (9, 0),
        cores: 16896,
        ..Gpu::new(7)
    }
}

#[test]
fn json_describes_each_gpu() {
    let run = discover(Some(&[Gpu::new(1), big_gpu()]), &["--json"]);
    assert!(run.succeeded, "{}", run.stderr);
    let found: Value = serde_json::from_str(&run.stdout).unwrap();
    assert_eq!(found["gpus"][0]["uuid"], Gpu::new(1).uuid);
    let big = json!({
        "index": 1,
        "minor": 7,
        "uuid": big_gpu().uuid,
        "product": "Big GPU 80GB",
        "memoryTotalBytes": 80u64 << 30,
        "memoryFreeBytes": 79u64 << 30,
        "unifiedMemory": false,
        "computeCapability": "9.0",
        "multiprocessors": 132,
        "uncorrectedEccErrors": 0,
        "nvlinkPeers": [],
    });
    assert_eq!(found["gpus"][1], big);
}

#[test]
fn json_names_the_gpus_that_each_one_reaches_over_nvlink() {
    let gpus = [(0, 1), (1, 2), (2, 1), (3, 0), (4, 1)].map(|(serial, nvlink_group)| Gpu {
        nvlink_group,
        ..Gpu::new(serial)
    });
    let found: Value = serde_json::from_str(&discover(Some(&gpus), &["--json"]).stdout).unwrap();
    for (index, peers) in [&[2, 4][..], &[], &[0, 4], &[], &[0, 2]].iter().enumerate() {
        let uuids: Vec<_> = peers.iter().map(|&peer| Gpu::new(peer).uuid).collect();
        assert_eq!(found["gpus"][index]["nvlinkPeers"], json!(uuids));
    }
}

#[test]
fn the_table_has_a_row_for_each_gpu() {
    let run = discover(Some(&[big_gpu()]), &[]);
    let table = "\
INDEX  UUID                                          MEMORY        FREE  COMPUTE  PRODUCT
0      GPU-00000000-0000-0000-0000-000000000007   81920 MiB   80896 MiB  9.0      Big GPU 80GB
";
    assert_eq!(run.stdout, table);
}

#[test]
fn a_lost_gpu_is_named_and_does_not_hide_the_others() {
    let lost = Gpu {
        lost: true,
        ..Gpu::new(1)
    };
    let run = discover(Some(&[lost, big_gpu()]), &[]);
    assert!(!run.succeeded);
    assert!(run.stdout.contains("Big GPU"));
    assert!(
        run.stderr.contains("index 0 cannot be read"),
        "{}",
        run.stderr
    );
}

fn with_memory(memory: Memory) -> Gpu {
    Gpu {
        memory,
        ..Gpu::new(1)
    }
}

#[test]
fn a_gpu_in_mig_mode_is_skipped_with_the_reason_and_is_no_failure() {
    for (memory, reason) in [
        (Memory::Mig, "it is in MIG mode"),
        (Memory::Forbidden, "the driver refuses to show its memory"),
    ] {
        let gpus = [with_memory(memory), big_gpu()];
        let run = discover(Some(&gpus), &[]);
        assert!(run.succeeded, "{}", run.stderr);
        let line = format!("Skipped GPU 0 ({}, Emulated GPU): {reason}", gpus[0].uuid);
        assert!(run.stdout.contains(&line), "{}", run.stdout);

        let found: Value =
            serde_json::from_str(&discover(Some(&gpus), &["--json"]).stdout).unwrap();
        assert_eq!(found["gpus"][0]["uuid"], gpus[1].uuid);
        assert_eq!(found["skipped"][0]["uuid"], gpus[0].uuid);
        assert!(
            found["skipped"][0]["reason"]
                .as_str()
                .unwrap()
                .starts_with(reason)
        );

        let alone = discover(Some(&gpus[..1]), &[]);
        assert!(!alone.succeeded && alone.stderr.contains("every GPU is skipped"));
    }
}

#[test]
fn a_gpu_with_unified_memory_has_the_hosts() {
    let run = discover(Some(&[with_memory(Memory::Unified)]), &["--json"]);
    assert!(run.succeeded, "{}", run.stderr);
    let found: Value = serde_json::from_str(&run.stdout).unwrap();
    let (_, total_bytes) = warmset_cuda::unified_memory().unwrap();
    assert_eq!(found["gpus"][0]["unifiedMemory"], true);
    assert_eq!(found["gpus"][0]["memoryTotalBytes"], total_bytes);
}

#[test]
fn finding_nothing_is_a_failure_that_names_its_cause() {
    for (gpus, cause) in [
        (None, "driver is not loaded"),
        (Some(&[][..]), "shows no GPU"),
    ] {
        let run = discover(gpus, &[]);
        assert!(!run.succeeded && run.stdout.is_empty());
        assert!(run.stderr.contains(cause), "{}", run.stderr);
    }
}

#[test]
fn a_library_that_cannot_be_loaded_is_named_with_the_fix() {
    // An empty file also hides the real library on a machine that has one.
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libnvidia-ml.so.1"), "").unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_warmset-device-plugin"));
    let run = run(command
        .arg("discover")
        .env("LD_LIBRARY_PATH", folder.path()));
    assert!(!run.succeeded);
    for words in [
        "no NVIDIA driver",
        "libnvidia-ml.so.1",
        "devices.source=cpu",
    ] {
        assert!(run.stderr.contains(words), "{}", run.stderr);
    }
}
