//! What failed tasks and hung workers do to a device.

use warmset_core::health::{MAX_RECENT_OOMS, OOM_LIFETIME};
use warmset_core::limits::MAX_COUNT;
use warmset_core::{Footprint, Sizing};
use warmset_crds::GpuState;

use super::*;

const COOLDOWN: Duration = Duration::from_mins(1);
const WATCHDOG: Duration = Duration::from_mins(5);

impl Rig {
    /// Runs a task that ends with `last`, and lists what followed that report.
    fn run(&mut self, work: Work, last: Report) -> Vec<String> {
        let name = format!("task-{}", self.versions);
        self.create_task_for("team", &name, work);
        assert_eq!(self.step(), [format!("assign {name}")]);
        self.report(&name, last);
        let done = self.step();
        self.delete_task(&name);
        done.iter().map(|it| it.replace(&name, "task")).collect()
    }

    fn fail(&mut self, times: usize) -> GpuState {
        for _ in 0..times {
            self.run(prompt(), failed(Reason::DeviceError));
        }
        self.gpu_status().state
    }

    /// The worker has been on the task "a" for a while, and has just sent a pulse.
    fn working(on_device: bool) -> Self {
        let mut rig = Self::warm(gpu("GPU-a"));
        rig.fail(2);
        rig.create_task("team", "a");
        rig.step();
        rig.report("a", at(Stage::Generating, 3));
        rig.wait(A_WHILE);
        rig.receive(ToPlugin::Pulse { on_device });
        rig.step();
        rig
    }
}

fn answered() -> Report {
    let mut report = finished();
    report.requests.completed = 1;
    report
}

fn out_of_memory(weight_bytes: u64) -> Report {
    Report {
        footprint: Some(Footprint {
            weight_bytes,
            ..Footprint::default()
        }),
        ..failed(Reason::CudaOutOfMemory)
    }
}

#[test]
fn three_failures_degrade_a_device_for_a_minute_and_then_the_count_starts_from_zero() {
    let mut rig = Rig::warm(gpu("GPU-a"));
    assert_eq!(rig.fail(2), GpuState::Idle);
    let done = rig.run(prompt(), out_of_memory(1));
    assert_eq!(done, ["gpu Degraded", "task Finished", "acknowledge task"]);
    assert!(!rig.state.device(0).takes_work());
    let status = rig.gpu_status();
    assert_eq!(status.degraded_until, Some(Time(rig.time() + COOLDOWN)));
    let message = "3 tasks in a row failed on it (DeviceError, DeviceError, CudaOutOfMemory), \
                   so it takes no work until 2030-01-01T00:02:00Z";
    assert_eq!(status.message.as_deref(), Some(message));

    rig.create_task("team", "waiting");
    assert_eq!(rig.wait(COOLDOWN.saturating_sub(TICK)), NOTHING);
    assert_eq!(rig.wait(TICK), ["assign waiting", "gpu Idle"]);
    assert_eq!(rig.gpu_status().degraded_until, None);
    rig.delete_task("waiting");
    rig.step();
    assert_eq!(rig.fail(2), GpuState::Idle);
    assert_eq!(rig.fail(1), GpuState::Degraded);
}

#[test]
fn only_a_task_that_answered_on_the_device_resets_the_count() {
    let prepare = batch("job", serde_json::json!({"prepare": {}}));
    let mut skipped = answered();
    skipped.batch.get_or_insert_default().skipped = 1;
    for (work, last, state) in [
        (range("job"), skipped, GpuState::Degraded),
        (prompt(), answered(), GpuState::Idle),
        (range("job"), answered(), GpuState::Idle),
        (prompt(), finished(), GpuState::Degraded),
        (prepare, answered(), GpuState::Degraded),
        (prompt(), failed(Reason::ModelNotFound), GpuState::Degraded),
    ] {
        let mut rig = Rig::warm(gpu("GPU-a"));
        rig.fail(2);
        rig.run(work, last);
        assert_eq!(rig.fail(1), state);
    }
}

#[test]
fn no_other_reason_counts_against_a_device() {
    let blamed = [Reason::DeviceError, Reason::CudaContextLost];
    for reason in Reason::KNOWN {
        let mut rig = Rig::warm(gpu("GPU-a"));
        rig.fail(2);
        rig.run(prompt(), failed(reason.clone()));
        assert_eq!(
            rig.state.device(0).takes_work(),
            !blamed.contains(reason),
            "{reason}"
        );
    }
}

#[test]
fn running_out_of_the_memory_that_a_job_asked_for_is_recorded_but_is_no_failure() {
    let mut rig = Rig::warm(gpu("GPU-a"));
    let sizing = Sizing {
        gpu_memory_bytes: Some(5),
        ..Sizing::default()
    };
    for _ in 0..3 {
        rig.run(Work { sizing, ..prompt() }, out_of_memory(9));
    }
    let status = rig.gpu_status();
    let footprints: Vec<_> = (status.recent_ooms.iter().map(|o| o.footprint_bytes)).collect();
    assert_eq!((status.state, footprints), (GpuState::Idle, vec![5; 3]));
}

#[test]
fn an_oom_is_stored_before_its_task_ends_and_stands_for_ten_minutes() {
    let mut rig = Rig::warm(gpu("GPU-a"));
    let done = rig.run(prompt(), out_of_memory(9));
    assert_eq!(done, ["gpu Idle", "task Finished", "acknowledge task"]);
    let oom = &rig.gpu_status().recent_ooms[0];
    assert_eq!(
        (&*oom.namespace, &oom.model, oom.footprint_bytes, oom.time.0),
        ("team", &prompt().model.key(), 9, rig.time())
    );

    rig.restart();
    rig.hello(&[]);
    rig.residency(&["model"]);
    assert_eq!(rig.wait(OOM_LIFETIME.saturating_sub(TICK)), NOTHING);
    assert_eq!(rig.wait(TICK), ["gpu Idle"]);
    assert_eq!(rig.gpu_status().recent_ooms, []);
}

#[test]
fn an_oom_goes_with_its_own_models_success_or_when_an_admin_clears_it() {
    let mut rig = Rig::warm(gpu("GPU-a"));
    let other = Work {
        model: resident("other").uri,
        ..prompt()
    };
    rig.run(other.clone(), out_of_memory(9));
    rig.run(prompt(), out_of_memory(9));
    rig.run(prompt(), answered());
    let left: Vec<_> = (rig.gpu_status().recent_ooms.iter().map(|o| &o.model)).collect();
    assert_eq!(left, [&other.model.key()]);

    rig.clear_faults_before(rig.time());
    rig.wait(A_WHILE);
    assert_eq!(rig.gpu_status().recent_ooms, []);
}

#[test]
fn a_worker_cannot_grow_the_list_of_ooms_or_name_a_wild_size() {
    let mut rig = Rig::warm(gpu("GPU-a"));
    for _ in 0..2 * MAX_RECENT_OOMS {
        rig.run(prompt(), failed(Reason::CudaOutOfMemory));
    }
    let mut wild = out_of_memory(u64::MAX);
    wild.footprint.as_mut().unwrap().workspace_bytes = u64::MAX;
    rig.run(prompt(), wild);
    let ooms = &rig.gpu_status().recent_ooms;
    assert_eq!(ooms.len(), MAX_RECENT_OOMS);
    assert_eq!(ooms.last().unwrap().footprint_bytes, MAX_COUNT);
}

#[test]
fn a_restart_neither_forgets_a_failure_nor_counts_it_twice() {
    let mut rig = Rig::warm(gpu("GPU-a"));
    rig.create_task_for("team", "a", range("job"));
    rig.create_task_for("team", "b", range("job"));
    rig.step();
    for api_is_down in [true, true, false] {
        rig.api_is_down = api_is_down;
        rig.restart();
        rig.hello(&["a", "b"]);
        rig.report("a", failed(Reason::DeviceError));
        rig.report("b", failed(Reason::DeviceError));
        rig.step();
    }
    assert!(rig.state.device(0).takes_work());
    assert_eq!(rig.fail(1), GpuState::Degraded);
    rig.restart();
    assert!(!rig.state.device(0).takes_work());

    rig.clear_faults_before(rig.time());
    assert_eq!(rig.step(), ["gpu Idle"]);
}

#[test]
fn a_clock_that_is_set_back_does_not_lengthen_the_cooldown() {
    let mut rig = Rig::warm(gpu("GPU-a"));
    rig.fail(3);
    rig.start.time -= Duration::from_hours(1);
    rig.watch();
    rig.wait(COOLDOWN + TICK);
    assert_eq!(rig.gpu_status().state, GpuState::Idle);
}

#[test]
fn a_worker_that_lost_its_context_gets_no_more_tasks_even_after_a_restart() {
    let mut rig = Rig::warm(gpu("GPU-a"));
    let done = rig.run(prompt(), failed(Reason::CudaContextLost));
    assert_eq!(done, ["gpu Idle", "task Finished", "acknowledge task"]);
    assert_eq!(rig.gpu_status().broken_worker, Some(holder("team")));
    rig.create_task("team", "next");
    rig.restart();
    rig.hello(&[]);
    assert_eq!(rig.step(), NOTHING);

    rig.lease(Some("other"));
    rig.create_task("other", "theirs");
    rig.hello(&[]);
    assert_eq!(rig.step(), ["assign theirs", "gpu Idle"]);
    assert_eq!(rig.gpu_status().broken_worker, None);
}

#[test]
fn a_worker_that_is_silent_for_five_minutes_has_hung() {
    let mut rig = Rig::working(true);
    rig.wait(WATCHDOG.saturating_sub(TICK));
    assert!(!rig.task_status().is_finished());
    assert_eq!(
        rig.wait(TICK),
        ["gpu Degraded", "a Finished", "acknowledge a"]
    );
    let report = rig.task_status();
    assert_eq!(report.verdict().unwrap_err().reason, Reason::WorkerHung);
    assert_eq!(report.usage.completion_tokens, 3);
    assert_eq!(rig.gpu_status().broken_worker, Some(holder("team")));
}

#[test]
fn a_hang_on_storage_and_a_worker_that_has_gone_are_not_the_devices_fault() {
    let mut reading = Rig::working(false);
    let mut gone = Rig::working(true);
    gone.restart();
    for (rig, reason) in [
        (&mut reading, Reason::WorkerHung),
        (&mut gone, Reason::WorkerLost),
    ] {
        rig.wait(WATCHDOG + TICK);
        assert_eq!(rig.task_status().verdict().unwrap_err().reason, reason);
        assert_eq!(rig.gpu_status().state, GpuState::Idle);
        assert_eq!(rig.gpu_status().broken_worker, Some(holder("team")));
    }
}

#[test]
fn pulses_keep_a_long_task_alive_at_no_cost_in_writes() {
    let mut rig = Rig::working(true);
    rig.wait(A_WHILE);
    for _ in 0..10 {
        rig.receive(ToPlugin::Pulse { on_device: true });
        assert_eq!(rig.wait(WATCHDOG / 2), NOTHING);
    }
}

#[test]
fn idleness_a_slow_start_and_a_pause_of_the_plugin_itself_are_no_hang() {
    let mut idle = Rig::warm(gpu("GPU-a"));
    assert_eq!(idle.wait(2 * WATCHDOG), NOTHING);

    let mut starting = Rig::new(gpu("GPU-a"));
    starting.step();
    starting.create_task("team", "a");
    starting.lease(Some("team"));
    assert_eq!(starting.wait(2 * WATCHDOG), NOTHING);

    let mut paused = Rig::working(true);
    paused.now += 2 * WATCHDOG;
    paused.step();
    assert!(!paused.task_status().is_finished());
}
