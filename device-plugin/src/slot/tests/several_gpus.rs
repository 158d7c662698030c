//! A worker that holds the slots 0, 2 and 3 of a node with four.

use warmset_core::Download;
use warmset_crds::{Allocation, GpuState, Preemption};

use super::*;
use crate::fixtures::inventory;
use crate::health::{Alarm, Cause};
use crate::nvml::Card;

const MEMBERS: [u32; 3] = [0, 2, 3];

impl Rig {
    fn four_gpus(mode: Allocation) -> Self {
        let mut rig = Self::new(gpu("GPU-0"));
        rig.world.allocation.mode = mode;
        let others = (1..4).map(|slot| View {
            occupant: gpu(&format!("GPU-{slot}")),
            ..rig.world.clone()
        });
        rig.others = others.collect();
        rig.watch();
        rig.step();
        rig
    }

    /// The worker is connected, and has a model of 3000 bytes.
    fn wide() -> Self {
        let mut rig = Self::four_gpus(Allocation::Exclusive);
        for slot in MEMBERS {
            rig.lease_slot(slot, Some("team"));
        }
        rig.reconnect(&[]);
        rig.wait(A_WHILE);
        rig
    }

    fn reconnect(&mut self, held: &[&str]) {
        self.hello(held);
        let model = ResidentModel {
            bytes: 3000,
            ..resident("model")
        };
        self.holds(vec![model], 3000);
    }

    fn lease_slot(&mut self, slot: u32, namespace: Option<&str>) {
        self.edit_gpu_of(slot, |spec| spec.holder = namespace.map(holder));
    }

    fn edit_last_task(&mut self, edit: impl FnOnce(&mut InferenceTaskSpec)) {
        let mut task = InferenceTask::clone(&self.tasks.pop().unwrap());
        edit(&mut task.spec);
        let task = self.stamp(task);
        self.tasks.push(task);
        self.watch();
    }

    fn create_wide_task(&mut self, name: &str) {
        self.create_task("team", name);
        self.edit_last_task(|spec| spec.gpus = names(&MEMBERS));
    }

    fn start_wide_task(&mut self, name: &str) {
        self.create_wide_task(name);
        assert_eq!(self.step(), [format!("assign {name}")]);
    }

    fn end_wide_task(&mut self, name: &str, last: Report) -> Vec<String> {
        self.start_wide_task(name);
        self.report(name, last);
        self.step()
    }

    fn xid_on(&mut self, slot: u32) {
        let (cause, time) = (Cause::Xid(74), self.time());
        let alarm = Alarm { cause, time };
        (self.world_of(slot).alarms).insert(alarm.key(&format!("GPU-{slot}")), alarm);
        self.watch();
    }

    /// A part of each slot's stored status.
    fn each<T>(&self, part: impl Fn(&GpuStatus) -> T) -> Vec<T> {
        let gpus = self.slots().map(|(_, world)| world.gpu.as_ref().unwrap());
        gpus.map(|gpu| part(gpu.status.as_ref().unwrap())).collect()
    }

    fn model_bytes(&self) -> Vec<u64> {
        self.each(|it| it.resident_models.iter().map(|model| model.bytes).sum())
    }
}

fn names(slots: &[u32]) -> Vec<String> {
    slots.iter().map(|&it| Gpu::name_for("node", it)).collect()
}

#[test]
fn every_member_shows_the_worker_and_only_the_first_has_its_socket() {
    use GpuState::{Generating, Idle};
    let mut rig = Rig::wide();
    assert_eq!(rig.model_bytes(), [1000, 0, 1000, 1000]);
    let listening = [0, 1, 2, 3].map(|slot| rig.state.worker(slot).is_some());
    assert_eq!(listening, [true, false, false, false]);

    rig.start_wide_task("a");
    rig.report("a", at(Stage::Generating, 3));
    rig.wait(A_WHILE);
    assert_eq!(
        rig.each(|it| it.state),
        [Generating, Idle, Generating, Generating]
    );
    assert_eq!(
        rig.each(|it| it.active_model.is_some()),
        [true, false, true, true]
    );

    rig.report("a", finished());
    let done = [
        "gpu Idle",
        "gpu Idle",
        "gpu Idle",
        "a Finished",
        "acknowledge a",
    ];
    assert_eq!(rig.step(), done);
}

#[test]
fn a_task_ends_only_once_every_members_write_has_returned() {
    let mut rig = Rig::wide();
    rig.start_wide_task("a");
    rig.residency(&["new"]);
    rig.report("a", finished());
    let now = rig.clock();
    let writes: Vec<_> = std::iter::from_fn(|| rig.state.next_write(0, now)).collect();
    assert!(writes.iter().map(|it| it.0).eq(MEMBERS));
    for (slot, write) in writes {
        assert!(rig.state.next_write(0, now).is_none());
        let (outcome, _) = rig.store(slot, &write);
        rig.state.wrote(slot, &write, outcome, now);
    }
    assert_eq!(rig.step(), ["a Finished", "acknowledge a"]);
}

#[test]
fn a_task_waits_until_its_worker_has_exactly_the_gpus_that_it_may_use() {
    for (leased, allocated, alternatives, is_assigned) in [
        (&[0, 2, 3][..], &[0, 2, 3][..], &[][..], true),
        (&[0, 2], &[0, 2, 3], &[], false),
        (&[0, 2, 3], &[0, 2], &[], false),
        (&[0, 1, 2], &[0, 1, 2], &[], false),
        (&[0, 1, 2], &[0, 1, 2], &[1], true),
        (&[0, 1, 2, 3], &[0, 1, 2, 3], &[1], false),
        (&[0, 1, 2, 3], &[0, 2, 3], &[], true),
    ] {
        let mut rig = Rig::four_gpus(Allocation::Shared);
        for &slot in allocated {
            rig.world_of(slot).allocation.allocated_to = Some(holder("team"));
        }
        for &slot in leased.iter().rev() {
            rig.lease_slot(slot, Some("team"));
        }
        rig.hello(&[]);
        rig.create_wide_task("a");
        rig.edit_last_task(|spec| spec.alternatives = names(alternatives));
        let found = rig.step().contains(&"assign a".to_owned());
        assert_eq!(
            found, is_assigned,
            "{leased:?} {allocated:?} {alternatives:?}"
        );
    }
}

#[test]
fn a_fault_on_one_member_shows_only_there_and_stops_the_whole_worker() {
    use GpuState::{Idle, Unhealthy};
    let mut rig = Rig::wide();
    for name in ["a", "b"] {
        rig.end_wide_task(name, failed(Reason::DeviceError));
    }
    rig.start_wide_task("c");
    rig.xid_on(3);
    rig.report("c", failed(Reason::DeviceError));
    rig.create_wide_task("d");
    let done = rig.wait(3 * A_WHILE);
    assert_eq!(done, ["gpu Unhealthy", "c Finished", "acknowledge c"]);
    assert_eq!(rig.each(|it| it.state), [Idle, Idle, Idle, Unhealthy]);

    rig.lease_slot(3, None);
    assert!(rig.step().contains(&"probe GPU-3".to_owned()));
}

#[test]
fn a_failure_or_an_oom_is_counted_once() {
    use GpuState::{Degraded, Idle};
    let mut rig = Rig::wide();
    rig.end_wide_task("oom", failed(Reason::CudaOutOfMemory));
    assert_eq!(rig.each(|it| it.recent_ooms.len()), [1, 0, 0, 0]);
    assert_eq!(MEMBERS.map(|slot| rig.state.device(slot).ooms), [1, 0, 0]);
    for name in ["a", "b", "c"] {
        rig.end_wide_task(name, failed(Reason::DeviceError));
    }
    assert_eq!(rig.each(|it| it.state), [Degraded, Idle, Idle, Idle]);
}

#[test]
fn a_hang_ends_the_task_once_and_every_member_names_the_broken_worker() {
    let mut rig = Rig::wide();
    rig.start_wide_task("a");
    let done = rig.wait(2 * timeouts().watchdog);
    assert_eq!(done.iter().filter(|it| *it == "a Finished").count(), 1);
    assert_eq!(
        rig.task_status().failure.as_ref().unwrap().reason,
        Reason::WorkerHung
    );
    rig.restart();
    rig.wait(A_WHILE);
    assert_eq!(
        rig.each(|it| it.broken_worker.is_some()),
        [true, false, true, true]
    );
}

#[test]
fn a_restart_writes_nothing_and_keeps_the_running_task() {
    let mut rig = Rig::wide();
    rig.start_wide_task("a");
    rig.restart();
    assert_eq!(rig.step(), NOTHING);
    rig.reconnect(&["a"]);
    assert_eq!(rig.wait(A_WHILE), NOTHING);
    assert_eq!(rig.model_bytes(), [1000, 0, 1000, 1000]);
}

#[test]
fn a_member_that_passes_to_another_namespace_shows_and_gives_it_nothing_of_the_former_worker() {
    for slot in [0, 2] {
        let mut rig = Rig::wide();
        rig.lease_slot(slot, Some("other"));
        rig.create_wide_task("a");
        assert_eq!(rig.state.worker(slot), Some(&holder("other")));
        let (protocol, tasks) = (warmset_wire::PROTOCOL, Vec::new());
        (rig.state).receive(slot, ToPlugin::Hello { protocol, tasks }, rig.clock());
        assert!(!rig.wait(A_WHILE).contains(&"assign a".to_owned()));
        assert_eq!(rig.model_bytes()[slot as usize], 0);
    }
}

#[test]
fn a_task_that_wants_any_one_member_preempts_the_worker() {
    let mut rig = Rig::wide();
    rig.start_wide_task("a");
    rig.create_task("other", "urgent");
    rig.edit_last_task(|spec| {
        spec.gpus = names(&[3]);
        spec.preempts = Some(Preemption {
            tasks: vec!["a".to_owned()],
            message: "made way".to_owned(),
        });
    });
    assert_eq!(rig.step(), ["stop a"]);
}

#[test]
fn any_members_download_is_sent_once_on_each_connection_that_understands_it() {
    let mut rig = Rig::wide();
    let want = |rig: &mut Rig, slot, name: Option<&str>| {
        let download = name.map(|name| Download {
            model: resident(name).uri,
            for_runtime: true,
            max_bytes: None,
        });
        rig.edit_gpu_of(slot, |spec| spec.download = download);
        rig.step()
    };
    assert_eq!(want(&mut rig, 1, Some("not-ours")), NOTHING);
    assert_eq!(want(&mut rig, 2, Some("next")), ["download hf://org/next"]);
    assert_eq!(want(&mut rig, 3, Some("next")), NOTHING);
    rig.reconnect(&[]);
    assert_eq!(rig.step(), ["download hf://org/next"]);
    assert_eq!(want(&mut rig, 2, None), NOTHING);
    assert_eq!(want(&mut rig, 3, None), ["download nothing"]);

    let (protocol, tasks) = (3, Vec::new());
    rig.receive(ToPlugin::Hello { protocol, tasks });
    assert_eq!(want(&mut rig, 0, Some("next")), NOTHING);
}

#[test]
fn a_workers_memory_is_not_taken_for_that_of_others_on_any_member() {
    let mut rig = Rig::wide();
    rig.holds(vec![resident("model")], 3 * (40 << 30));
    rig.step();
    rig.now += TICK;
    for slot in 0..4 {
        let (now, uuid) = (rig.now, format!("GPU-{slot}"));
        let world = rig.world_of(slot);
        world.polled_at = now;
        world.occupant = Occupant::Gpu(Card {
            memory_free_bytes: 40 << 30,
            ..card(&uuid)
        });
    }
    rig.watch();
    rig.wait(A_WHILE);
    let others = rig.each(|it| it.memory.unwrap().used_by_others_bytes >> 30);
    assert_eq!(others, [0, 40, 0, 0]);
}

#[test]
fn nvlink_peers_are_the_slots_of_the_linked_gpus_that_are_offered() {
    let linked = |uuid, peers: &[&str]| Card {
        nvlink_peers: peers.iter().map(|&peer| peer.to_owned()).collect(),
        ..card(uuid)
    };
    let node = inventory([
        linked("GPU-a", &["GPU-c", "GPU-excluded"]),
        card("GPU-b"),
        linked("GPU-c", &["GPU-a"]),
    ]);
    assert_eq!(
        [0, 1, 2].map(|it| node.nvlink_peers(it)),
        [vec![2], vec![], vec![0]]
    );

    let mut rig = Rig::new(gpu("GPU-a"));
    rig.world.nvlink_peers = node.nvlink_peers(0);
    rig.watch();
    rig.step();
    assert_eq!(rig.gpu_status().nvlink_peers, [2]);
}
