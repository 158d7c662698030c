use warmset_core::limits::{MAX_COUNT, MAX_MODELS_IN_MEMORY, MAX_RESIDENT_MODELS};

use super::*;
use crate::fixtures::{cached, parked};
use crate::nvml::Card;
use crate::session::state::RECONNECT_GRACE;
use crate::slot::device::GPU_WRITE_INTERVAL;

#[test]
fn a_gpu_object_appears_once_kubelet_knows_the_device() {
    let mut rig = Rig::new(gpu("GPU-a"));
    rig.world.is_registered = false;
    rig.watch();
    assert_eq!(rig.wait(A_WHILE), NOTHING);

    rig.world.is_registered = true;
    rig.watch();
    assert_eq!(rig.step(), ["create gpu", "gpu Idle"]);
    assert_eq!(rig.gpu_status().uuid.as_deref(), Some("GPU-a"));
}

#[test]
fn nothing_is_created_for_an_empty_slot() {
    assert_eq!(Rig::new(missing()).wait(A_WHILE), NOTHING);
}

#[test]
fn free_memory_is_written_only_once_it_has_moved_by_a_step() {
    let mut rig = Rig::warm(gpu("GPU-a"));
    let with_free = |gibibytes: u64| {
        Occupant::Gpu(Card {
            memory_free_bytes: gibibytes << 30,
            ..card("GPU-a")
        })
    };
    assert_eq!(rig.find(with_free(79)), NOTHING);
    assert_eq!(rig.find(with_free(77)), NOTHING);
    assert_eq!(rig.find(with_free(76)), ["gpu Idle"]);
    assert_eq!(rig.gpu_status().memory.unwrap().free_bytes, 76 << 30);
}

#[test]
fn a_restart_with_a_live_worker_writes_nothing() {
    let mut rig = Rig::warm(gpu("GPU-a"));
    rig.restart();
    assert_eq!(rig.wait(RECONNECT_GRACE / 2), NOTHING);
    rig.hello(&[]);
    rig.residency(&["model"]);
    assert_eq!(rig.wait(A_WHILE), NOTHING);
}

#[test]
fn a_worker_that_stays_away_loses_its_residency() {
    let hang_up: fn(&mut Rig) = |rig| rig.state.session_mut(0).disconnected(rig.now);
    for leave in [hang_up, Rig::restart] {
        let mut rig = Rig::warm(Occupant::Cpu);
        leave(&mut rig);
        assert_eq!(rig.wait(RECONNECT_GRACE), ["gpu Idle"]);
        assert_eq!(rig.gpu_status().resident_models, []);
    }
}

#[test]
fn residency_ends_with_the_lease() {
    let mut rig = Rig::warm(Occupant::Cpu);
    rig.lease(Some("other"));
    assert_eq!(rig.step(), ["gpu Idle"]);
    assert_eq!(rig.gpu_status().resident_models, []);
}

#[test]
fn a_restless_worker_cannot_flood_the_api_server() {
    let mut rig = Rig::warm(Occupant::Cpu);
    let mut writes = 0;
    for round in 0..100 {
        rig.residency(&[&format!("model-{round}"), "other"]);
        rig.report("unknown", finished());
        writes += rig.step().len();
    }
    assert_eq!(writes, 1);
    assert_eq!(rig.wait(GPU_WRITE_INTERVAL), ["gpu Idle"]);

    rig.residency(&["other", "model-99"]);
    assert_eq!(rig.wait(A_WHILE), NOTHING);
}

#[test]
fn a_workers_list_of_models_is_bounded() {
    let mut rig = Rig::warm(Occupant::Cpu);
    let model = ResidentModel {
        revision: "\x1b\né".repeat(100) + &"a".repeat(1000),
        bytes: u64::MAX,
        namespace: Some("other".to_owned()),
        ..resident("model")
    };
    let mut models = vec![model; 1000];
    models[0] = cached("other", "invented");
    rig.holds(models, 0);
    rig.step();

    let stored = &rig.gpu_status().resident_models;
    assert_eq!(stored.len(), MAX_MODELS_IN_MEMORY);
    assert!(stored.iter().all(|model| model.namespace.is_none()));
    assert_eq!(stored[0].revision, "a".repeat(128));
    assert_eq!(stored[0].bytes, MAX_COUNT);
}

#[test]
fn each_model_is_listed_in_its_quickest_tier_and_the_disk_outlasts_the_worker() {
    let mut rig = Rig::warm(Occupant::Cpu);
    let disk = [
        cached("other", "model"),
        cached("team", "a"),
        cached("team", "model"),
    ];
    rig.world.cached = disk.clone().into();
    rig.watch();
    let models = vec![parked("a"), resident("model")];
    rig.holds(models, 0);
    rig.step();
    let listed = [resident("model"), parked("a"), cached("other", "model")];
    assert_eq!(rig.gpu_status().resident_models, listed);

    rig.lease(None);
    rig.step();
    assert_eq!(rig.gpu_status().resident_models, disk);
}

#[test]
fn neither_the_use_of_cached_models_nor_a_restart_costs_a_write() {
    let mut rig = Rig::warm(Occupant::Cpu);
    rig.world.cached = [cached("team", "a"), cached("team", "b")].into();
    rig.watch();
    assert_eq!(rig.wait(A_WHILE), ["gpu Idle"]);

    rig.world.cached = [cached("team", "b"), cached("team", "a")].into();
    rig.restart();
    assert_eq!(rig.wait(RECONNECT_GRACE / 2), NOTHING);
}

#[test]
fn a_full_disk_does_not_crowd_out_the_workers_models() {
    let mut rig = Rig::warm(Occupant::Cpu);
    let names = (0..MAX_RESIDENT_MODELS).map(|number| number.to_string());
    rig.world.cached = names.map(|name| cached("other", &name)).collect();
    rig.watch();
    rig.step();
    let stored = &rig.gpu_status().resident_models;
    assert_eq!(
        (stored.len(), &stored[0]),
        (MAX_RESIDENT_MODELS, &resident("model"))
    );
}

#[test]
fn a_new_limit_on_resident_models_reaches_the_status_and_a_running_worker() {
    let mut rig = Rig::warm(Occupant::Cpu);
    rig.world.max_resident_models = 7;
    rig.create_task("team", "task");
    let messages = rig.state.next_messages(0, rig.clock());
    assert!(matches!(
        messages[..],
        [ToWorker::Assign {
            max_resident_models: 7,
            ..
        }]
    ));
    rig.step();
    assert_eq!(rig.gpu_status().max_resident_models, Some(7));
}

#[test]
fn a_gpu_that_vanishes_is_unhealthy_until_it_is_back() {
    let mut rig = Rig::warm(gpu("GPU-a"));
    let healthy = rig.gpu_status().clone();
    assert_eq!(rig.find(missing()), ["gpu Unhealthy"]);
    assert!(
        rig.gpu_status()
            .message
            .as_ref()
            .unwrap()
            .contains("no driver")
    );
    let status = rig.state.status(0);
    assert_eq!(status.unwrap().resident_models, []);
    // Its worker is still heard, since it may have a failure to report.
    assert_eq!(rig.state.worker(0), Some(&holder("team")));

    assert_eq!(rig.find(gpu("GPU-a")), ["gpu Idle"]);
    assert_eq!(rig.gpu_status(), &healthy);
}

#[test]
fn another_device_in_the_slot_gets_a_new_object_and_no_lease() {
    for (before, after) in [
        (gpu("GPU-a"), gpu("GPU-b")),
        (gpu("GPU-a"), Occupant::Cpu),
        (Occupant::Cpu, gpu("GPU-a")),
    ] {
        let mut rig = Rig::warm(before);
        rig.world.occupant = after;
        rig.watch();
        assert_eq!(rig.state.worker(0), None);
        assert_eq!(rig.step(), ["delete gpu", "create gpu", "gpu Idle"]);
        assert_eq!(rig.gpu_status().resident_models, []);
    }
}

#[test]
fn the_object_of_a_slot_that_is_no_longer_offered_is_deleted() {
    for (before, after) in [
        (Occupant::Cpu, Occupant::Unused),
        (Occupant::Cpu, missing()),
        (gpu("GPU-a"), Occupant::Unused),
    ] {
        assert_eq!(Rig::warm(before).find(after), ["delete gpu"]);
    }
}
