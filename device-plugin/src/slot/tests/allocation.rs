//! A GPU that kubelet allocates through NVIDIA's device plugin or DRA driver.

use warmset_crds::{Allocation, Withheld};

use super::*;
use crate::health::Cause;

impl Rig {
    /// A settled slot with no pod.
    fn in_mode(mode: Allocation) -> Self {
        let mut rig = Self::new(gpu("GPU-a"));
        rig.kubelet(|it| it.mode = mode);
        rig
    }

    /// The worker of "team" has the GPU and its lease, and is running the task "a".
    fn running_shared() -> Self {
        let mut rig = Self::in_mode(Allocation::Shared);
        rig.allocate_to(Some("team"));
        rig.start_worker();
        assert!(rig.step().contains(&"assign a".to_owned()));
        rig.report("a", at(Stage::Generating, 3));
        rig.wait(A_WHILE);
        rig
    }

    fn start_worker(&mut self) {
        self.lease(Some("team"));
        self.hello(&[]);
        self.create_task("team", "a");
    }

    fn kubelet(&mut self, edit: impl FnOnce(&mut GpuAllocation)) -> Vec<String> {
        edit(&mut self.world.allocation);
        self.watch();
        self.step()
    }

    fn allocate_to(&mut self, namespace: Option<&str>) -> Vec<String> {
        self.kubelet(|it| it.allocated_to = namespace.map(holder))
    }
}

#[test]
fn a_change_of_mode_recreates_the_object_but_an_upgrade_does_not() {
    let mut rig = Rig::warm(gpu("GPU-a"));
    let mut released = Gpu::clone(rig.world.gpu.as_ref().unwrap());
    released.status.as_mut().unwrap().allocation = None;
    rig.world.gpu = Some(rig.stamp(released));
    rig.restart();
    assert_eq!(rig.step(), ["gpu Idle"]);
    assert_eq!(rig.state.worker(0), Some(&holder("team")));

    let done = rig.kubelet(|it| it.mode = Allocation::Shared);
    assert_eq!(done, ["delete gpu", "create gpu", "gpu Idle"]);
    assert_eq!(rig.gpu_status().allocation, Some(Allocation::Shared));
    assert_eq!(rig.state.worker(0), None);
}

#[test]
fn each_change_of_pod_is_written_at_once() {
    let mut rig = Rig::in_mode(Allocation::Shared);
    for namespace in [Some("ml"), None, Some("team")] {
        assert_eq!(rig.allocate_to(namespace), ["gpu Idle"]);
        assert_eq!(rig.gpu_status().allocated_to, namespace.map(holder));
    }
    assert_eq!(rig.allocate_to(Some("team")), NOTHING);
}

#[test]
fn a_task_is_assigned_only_where_its_worker_is_and_never_on_an_excluded_gpu() {
    use Allocation::{Dra, Shared};
    for (mode, pod, withheld, is_assigned) in [
        (Shared, Some("team"), None, true),
        (Shared, Some("team"), Some(Withheld::NotAllocatable), true),
        (Shared, Some("team"), Some(Withheld::Excluded), false),
        (Shared, Some("ml"), None, false),
        (Shared, None, None, false),
        (Dra, None, None, true),
        (Dra, Some("ml"), None, false),
    ] {
        let mut rig = Rig::in_mode(mode);
        rig.kubelet(|it| (it.allocated_to, it.withheld) = (pod.map(holder), withheld));
        rig.start_worker();
        let found = rig.step().contains(&"assign a".to_owned());
        assert_eq!(found, is_assigned, "{mode:?} {pod:?} {withheld:?}");
    }
}

#[test]
fn a_slot_times_out_only_a_worker_that_is_on_its_gpu() {
    for (pod, has_ended) in [(Some("team"), true), (None, false)] {
        let mut rig = Rig::running_shared();
        rig.state.session_mut(0).disconnected(rig.now);
        rig.allocate_to(pod);
        rig.wait(2 * timeouts().watchdog);
        assert_eq!(rig.task_status().is_finished(), has_ended);
    }
}

#[test]
fn a_silent_kubelet_neither_frees_a_gpu_nor_interrupts_its_worker() {
    let mut rig = Rig::running_shared();
    (
        rig.world.allocation.allocated_to,
        rig.world.allocation.is_stale,
    ) = (None, true);
    rig.restart();
    rig.hello(&["a"]);
    assert_eq!(rig.step(), NOTHING);
    rig.create_task("team", "b");
    rig.report("a", finished());
    assert!(rig.step().contains(&"assign b".to_owned()));
    let status = rig.gpu_status();
    assert_eq!(status.allocated_to, Some(holder("team")));
    assert_eq!(status.withheld, None);

    let mut free = Rig::in_mode(Allocation::Shared);
    free.kubelet(|it| it.is_stale = true);
    assert_eq!(free.gpu_status().withheld, Some(Withheld::NotAllocatable));
}

#[test]
fn a_gpu_is_probed_only_while_no_pod_can_be_using_it() {
    type Edit = fn(&mut GpuAllocation);
    let cases: [(Edit, bool); 5] = [
        (|_| {}, true),
        (|it| it.allocated_to = Some(holder("ml")), false),
        (|it| it.is_stale = true, false),
        (|it| it.withheld = Some(Withheld::Excluded), false),
        (
            |it| (it.allocated_to, it.is_placeholder) = (Some(holder("system")), true),
            true,
        ),
    ];
    for (edit, is_probed) in cases {
        let mut rig = Rig::in_mode(Allocation::Shared);
        rig.kubelet(edit);
        rig.alarm(Cause::Xid(74));
        let found = rig.wait(3 * A_WHILE).contains(&"probe GPU-a".to_owned());
        assert_eq!(found, is_probed, "{:?}", rig.world.allocation);
    }
}

#[test]
fn a_probe_stops_for_a_new_pod_and_runs_again_after_it() {
    let mut rig = Rig::in_mode(Allocation::Shared);
    rig.alarm(Cause::Xid(74));
    assert_eq!(rig.wait(A_WHILE), ["probe GPU-a"]);
    assert!(!rig.state.device_mut(0).must_stop_probe());
    rig.allocate_to(Some("ml"));
    assert!(rig.state.device_mut(0).must_stop_probe());
    assert_eq!(rig.wait(A_WHILE), NOTHING);
    assert_eq!(rig.allocate_to(None), ["probe GPU-a", "gpu Unhealthy"]);
}

#[test]
fn another_pods_memory_costs_no_write_and_is_forgotten_when_it_ends() {
    let mut rig = Rig::in_mode(Allocation::Shared);
    assert_eq!(rig.others_with(900), 900);
    rig.allocate_to(Some("ml"));
    let before = rig.versions;
    assert_eq!(rig.others_with(70_000), 900);
    assert_eq!(rig.versions, before);

    rig.allocate_to(None);
    let others_bytes = rig.gpu_status().memory.unwrap().used_by_others_bytes;
    assert_eq!(others_bytes >> 20, 900);
    assert_eq!(rig.others_with(2000), 2000);
}
