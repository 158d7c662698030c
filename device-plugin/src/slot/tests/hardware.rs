//! How a hardware fault takes a GPU out of service, and how the GPU comes back.

use warmset_crds::GpuState;

use super::*;
use crate::health::{Alarm, Cause};
use crate::nvml::Card;

const PROBE_WAIT: Duration = Duration::from_mins(1);

impl Rig {
    pub(super) fn alarm(&mut self, cause: Cause) -> Vec<String> {
        let time = self.time();
        let alarm = Alarm { cause, time };
        self.world.alarms.insert(alarm.key("GPU-a"), alarm);
        self.watch();
        self.step()
    }

    /// The GPU has just had XID 74, and its worker has gone.
    fn unhealthy() -> Self {
        let mut rig = Self::warm(gpu("GPU-a"));
        assert_eq!(rig.alarm(Cause::Xid(74)), ["gpu Unhealthy"]);
        rig.lease(None);
        rig.step();
        rig
    }

    fn reboot(&mut self) {
        self.now += Duration::from_secs(1);
        let boot_time = self.time();
        for faults in self.record.values_mut() {
            faults.note_boot(boot_time);
        }
        self.world.alarms.clear();
        self.restart();
    }

    #[track_caller]
    fn expect_probe_after(&mut self, wait: Duration) {
        assert_eq!(self.wait(wait.saturating_sub(TICK)), NOTHING);
        assert_eq!(self.wait(TICK), ["probe GPU-a"]);
    }

    fn probed(&mut self, verdict: Result<(), &str>) -> Vec<String> {
        let (verdict, now) = (verdict.map_err(String::from), self.time());
        self.state.device_mut(0).health.probed(verdict, now);
        self.step()
    }

    fn why(&self) -> (&str, &str) {
        let GpuStatus {
            reason, message, ..
        } = self.gpu_status();
        (reason.as_ref().unwrap(), message.as_ref().unwrap())
    }
}

#[test]
fn a_fault_is_written_at_once_and_its_gpu_is_neither_given_work_nor_probed_beside_its_worker() {
    let mut rig = Rig::warm(gpu("GPU-a"));
    rig.residency(&["other"]);
    assert_eq!(rig.step(), ["gpu Idle"]);
    assert_eq!(rig.alarm(Cause::Xid(74)), ["gpu Unhealthy"]);
    let (reason, message) = rig.why();
    assert_eq!(reason, "XidError");
    assert!(message.starts_with("the driver reported XID 74 at 2030-01-01T00:01:00Z"));

    rig.create_task("team", "a");
    assert_eq!(rig.wait(10 * PROBE_WAIT), NOTHING);
}

#[test]
fn a_fault_outlasts_a_restart_and_failed_probes_until_one_passes() {
    let mut rig = Rig::unhealthy();
    rig.world.alarms.clear();
    rig.restart();
    rig.expect_probe_after(PROBE_WAIT);
    assert_eq!(rig.probed(Err("reset it")), ["gpu Unhealthy"]);
    assert!(rig.why().1.ends_with("Its last probe failed: reset it"));

    rig.expect_probe_after(PROBE_WAIT);
    assert_eq!(rig.probed(Err("reset it")), NOTHING);
    rig.expect_probe_after(PROBE_WAIT);
    assert_eq!(rig.probed(Ok(())), ["gpu Idle"]);
    assert_eq!(rig.gpu_status().reason, None);
    assert_eq!(rig.wait(10 * PROBE_WAIT), NOTHING);
}

#[test]
fn a_fault_during_a_probe_voids_its_pass_and_the_first_cause_is_kept() {
    let mut rig = Rig::unhealthy();
    rig.expect_probe_after(PROBE_WAIT);
    assert_eq!(rig.alarm(Cause::Ecc), NOTHING);
    assert_eq!(rig.probed(Ok(())), NOTHING);
    assert_eq!(rig.why().0, "XidError");
    rig.expect_probe_after(PROBE_WAIT);
}

#[test]
fn a_gpu_that_needs_a_reset_is_not_probed_until_its_node_has_rebooted() {
    let mut rig = Rig::unhealthy();
    // A milder alarm comes before the slot has seen the one that calls for a reset.
    let (cause, time) = (Cause::Xid(119), rig.time());
    let alarm = Alarm { cause, time };
    rig.world.alarms.insert(alarm.key("GPU-a"), alarm);
    rig.alarm(Cause::Xid(154));
    rig.wait(Duration::from_secs(1));
    let message = rig.why().1;
    assert!(message.contains("XID 119") && message.contains("needs a reset"));

    rig.world.alarms.clear();
    rig.restart();
    assert_eq!(rig.wait(10 * PROBE_WAIT), NOTHING);

    rig.reboot();
    assert!(rig.step().contains(&"probe GPU-a".to_owned()));
    assert_eq!(rig.probed(Ok(())), ["gpu Idle"]);
}

#[test]
fn a_fault_after_a_reboot_needs_another_reset_and_an_admin_can_vouch_for_one() {
    let mut rig = Rig::unhealthy();
    rig.alarm(Cause::Xid(95));
    rig.reboot();
    rig.alarm(Cause::Xid(120));
    assert_eq!(rig.wait(10 * PROBE_WAIT), NOTHING);
    assert!(rig.why().1.contains("XID 120"));

    rig.clear_faults_before(rig.time());
    assert_eq!(rig.step(), ["gpu Idle"]);
}

#[test]
fn each_relapse_doubles_the_wait_for_a_probe_until_a_day_passes_with_none() {
    let mut rig = Rig::unhealthy();
    for (waits, healthy_hours) in [(1, 0), (2, 23), (4, 24), (1, 0)] {
        rig.expect_probe_after(waits * PROBE_WAIT);
        assert_eq!(rig.probed(Ok(())), ["gpu Idle"]);
        rig.now += Duration::from_hours(healthy_hours);
        assert_eq!(rig.alarm(Cause::Xid(74)), ["gpu Unhealthy"]);
    }
}

#[test]
fn an_admin_clears_only_earlier_faults_and_each_value_acts_once() {
    let mut rig = Rig::unhealthy();
    rig.clear_faults_before(rig.time() - Duration::from_secs(1));
    assert_eq!(rig.step(), NOTHING);
    rig.clear_faults_before(rig.time() + Duration::from_hours(1));
    assert_eq!(rig.step(), ["gpu Idle"]);

    assert_eq!(rig.alarm(Cause::Ecc), ["gpu Unhealthy"]);
    rig.world.alarms.clear();
    rig.restart();
    assert_eq!(rig.step(), NOTHING);
}

#[test]
fn only_a_rise_in_the_count_of_ecc_errors_is_a_fault() {
    let mut rig = Rig::warm(gpu("GPU-a"));
    let counting = |count| {
        Occupant::Gpu(Card {
            uncorrected_ecc_errors: count,
            ..card("GPU-a")
        })
    };
    assert_eq!(rig.find(counting(Some(2))), ["gpu Unhealthy"]);
    assert_eq!(rig.why().0, "EccError");
    rig.clear_faults_before(rig.time());
    rig.step();
    rig.restart();
    rig.hello(&[]);
    rig.residency(&["model"]);
    for count in [Some(2), None, Some(2), Some(0)] {
        assert_eq!(rig.find(counting(count)), NOTHING);
    }
    assert_eq!(rig.find(counting(Some(1))), ["gpu Unhealthy"]);
}

#[test]
fn a_lost_gpu_that_comes_back_must_pass_a_probe() {
    let mut rig = Rig::warm(gpu("GPU-a"));
    rig.alarm(Cause::Lost);
    rig.lease(None);
    rig.find(missing());
    assert_eq!(rig.wait(10 * PROBE_WAIT), NOTHING);
    assert_eq!(rig.why().0, "DeviceLost");

    assert_eq!(rig.find(gpu("GPU-a")), ["probe GPU-a"]);
    assert_eq!(rig.probed(Ok(())), ["gpu Idle"]);
}

#[test]
fn a_fault_stays_with_its_card_and_not_with_the_slot() {
    let mut rig = Rig::unhealthy();
    rig.find(gpu("GPU-b"));
    assert_eq!(rig.gpu_status().state, GpuState::Idle);
    rig.find(gpu("GPU-a"));
    assert_eq!(rig.why().0, "XidError");
}
