use warmset_core::limits::MAX_RESULT_BYTES;
use warmset_core::{FinishReason, PromptResult};

use super::*;
use crate::session::relay::{FIRST_PROGRESS, PROGRESS_INTERVAL};

/// The worker has been handed the task "a".
fn running() -> Rig {
    let mut rig = Rig::warm(Occupant::Cpu);
    rig.create_task("team", "a");
    assert_eq!(rig.step(), ["assign a"]);
    rig
}

#[test]
fn a_quick_warm_task_costs_one_write_and_no_wait() {
    let mut rig = running();
    rig.report("a", at(Stage::Generating, 0));
    assert_eq!(rig.step(), NOTHING);
    rig.report("a", finished());
    assert_eq!(rig.step(), ["a Finished", "acknowledge a"]);
    rig.delete_task("a");
    assert_eq!(rig.wait(Duration::from_mins(1)), NOTHING);
}

#[test]
fn a_long_task_has_its_progress_stored_at_a_steady_pace() {
    let mut rig = running();
    rig.report("a", at(Stage::Loading, 0));
    assert_eq!(rig.wait(FIRST_PROGRESS), ["a Loading", "gpu Generating"]);
    assert_eq!(rig.gpu_status().active_model, Some(resident("model").uri));

    for tokens in 0..100 {
        rig.report("a", at(Stage::Generating, tokens));
        assert_eq!(rig.step(), NOTHING);
    }
    assert_eq!(rig.wait(PROGRESS_INTERVAL), ["a Generating"]);
    assert_eq!(rig.task_status().usage.completion_tokens, 99);

    rig.report("a", finished());
    assert_eq!(rig.step(), ["gpu Idle", "a Finished", "acknowledge a"]);
}

#[test]
fn a_model_is_seen_to_be_warm_before_its_task_is_seen_to_end() {
    let mut rig = running();
    rig.residency(&[]);
    assert_eq!(rig.step(), ["gpu Idle"]);
    rig.residency(&["other"]);
    rig.report("a", finished());
    assert_eq!(rig.step(), ["gpu Idle", "a Finished", "acknowledge a"]);
    assert_eq!(rig.gpu_status().resident_models, [resident("other")]);
}

#[test]
fn tasks_go_one_at_a_time_and_oldest_first() {
    let mut rig = running();
    rig.create_task("team", "z");
    rig.create_task("team", "b");
    assert_eq!(rig.step(), NOTHING);
    rig.report("a", finished());
    assert_eq!(rig.step(), ["assign z", "a Finished", "acknowledge a"]);
}

#[test]
fn a_preemptor_is_handed_over_with_the_stop_and_a_queued_victim_never_starts() {
    let mut rig = running();
    rig.create_task("team", "queued");
    rig.create_preemptor("team", "urgent", &["a", "queued"]);
    assert_eq!(rig.step(), ["stop a", "assign urgent", "queued Finished"]);
    let failure = rig.tasks[1].status.clone().unwrap().failure;
    assert_eq!(failure, Some(Failure::new(Reason::Preempted, "made way")));
    assert_eq!(rig.step(), NOTHING);

    rig.hello(&["a", "urgent"]);
    assert_eq!(rig.step(), ["stop a"]);
    rig.report("a", failed(Reason::Preempted));
    assert_eq!(rig.step(), ["a Finished", "acknowledge a"]);
}

#[test]
fn another_namespaces_task_stops_the_workers_and_is_not_shown_to_it() {
    let mut rig = running();
    rig.create_preemptor("other", "urgent", &["a"]);
    assert_eq!(rig.step(), ["stop a"]);
}

#[test]
fn only_the_next_range_of_the_same_batch_is_handed_over_early() {
    let mut rig = Rig::warm(Occupant::Cpu);
    for (name, job) in [("a", "one"), ("b", "one"), ("c", "one"), ("d", "two")] {
        rig.create_task_for("team", name, range(job));
    }
    assert_eq!(rig.step(), ["assign a", "assign b"]);
    rig.report("a", finished());
    assert_eq!(rig.step(), ["assign c", "a Finished", "acknowledge a"]);
    rig.report("b", finished());
    assert_eq!(rig.step(), ["b Finished", "acknowledge b"]);
}

#[test]
fn a_deleted_task_is_cancelled_and_its_late_report_dropped() {
    let mut rig = running();
    rig.delete_task("a");
    rig.create_task("team", "b");
    assert_eq!(rig.step(), ["cancel a", "assign b"]);
    rig.report("a", finished());
    assert_eq!(rig.step(), NOTHING);
}

#[test]
fn a_worker_neither_hears_of_nor_ends_another_holders_task() {
    let mut rig = Rig::warm(Occupant::Cpu);
    rig.create_task("other", "a");
    rig.hello(&["a"]);
    rig.report("a", finished());
    assert_eq!(rig.step(), ["cancel a"]);

    // The former holder's connection does not carry over to the new lease.
    rig.lease(Some("other"));
    assert_eq!(rig.step(), ["gpu Idle"]);
    rig.hello(&[]);
    assert_eq!(rig.step(), ["assign a"]);
}

#[test]
fn a_finished_report_is_acknowledged_only_once_it_is_stored() {
    let mut rig = running();
    rig.api_is_down = true;
    rig.report("a", finished());
    let tries = rig.wait(Duration::from_mins(1));
    assert!(tries.iter().all(|what| what == "fail"), "{tries:?}");
    assert!((5..15).contains(&tries.len()), "{tries:?}");

    rig.api_is_down = false;
    let done = rig.wait(Duration::from_secs(10));
    assert_eq!(done, ["a Finished", "acknowledge a"]);
}

#[test]
fn a_workers_last_report_outlives_it_and_its_lease() {
    let mut rig = running();
    rig.report("a", finished());
    rig.state.session_mut(0).disconnected(rig.now);
    rig.lease(None);
    assert_eq!(rig.step(), ["gpu Idle", "a Finished"]);
}

#[test]
fn a_finished_report_is_never_replaced() {
    let mut rig = running();
    rig.report("a", finished());
    rig.report("a", at(Stage::Generating, 1));
    rig.step();
    rig.report("a", at(Stage::Finished, 2));
    assert_eq!(rig.wait(Duration::from_mins(1)), NOTHING);
    assert_eq!(rig.task_status(), &finished());
}

#[test]
fn a_stale_watch_does_not_run_a_finished_task_again() {
    let mut rig = running();
    let stale = rig.tasks.clone();
    rig.report("a", finished());
    let (_, write) = rig.state.next_write(0, rig.clock()).unwrap();
    let (outcome, _) = rig.store(0, &write);
    rig.state.wrote(0, &write, outcome, rig.clock());
    assert_eq!(rig.step(), ["acknowledge a"]);

    rig.state
        .observe([(0, rig.view(0, &rig.world))], &stale, rig.clock());
    assert_eq!(rig.step(), NOTHING);
}

#[test]
fn after_a_restart_a_replayed_report_is_stored_once() {
    let mut rig = running();
    rig.report("a", finished());
    for expected in [&["a Finished", "acknowledge a"][..], &["acknowledge a"]] {
        rig.restart();
        rig.hello(&["a"]);
        rig.report("a", finished());
        assert_eq!(rig.step(), expected);
    }
}

#[test]
fn after_a_restart_the_worker_learns_what_it_missed() {
    let mut rig = running();
    rig.restart();
    rig.hello(&["a"]);
    assert_eq!(rig.step(), NOTHING);

    rig.restart();
    rig.hello(&["deleted"]);
    assert_eq!(rig.step(), ["cancel deleted", "assign a"]);
}

#[test]
fn an_oversized_report_is_cut_to_what_can_be_stored() {
    let mut rig = running();
    let text = "a".repeat(MAX_RESULT_BYTES + 1);
    let results = vec![PromptResult::answered(0, text, FinishReason::Stop)];
    rig.report(
        "a",
        Report {
            results,
            ..finished()
        },
    );
    rig.step();
    assert!(rig.task_status().results[0].truncated);
}

#[test]
fn a_report_that_the_server_refuses_ends_the_task_with_a_failure() {
    let mut rig = running();
    rig.report("a", finished());
    let (_, write) = rig.state.next_write(0, rig.clock()).unwrap();
    rig.state.wrote(0, &write, Outcome::Refused, rig.clock());
    let done = rig.wait(Duration::from_secs(1));
    assert_eq!(done, ["a Finished", "acknowledge a"]);
    let failure = rig.task_status().verdict().unwrap_err();
    assert_eq!(failure.reason, Reason::WorkerLost);
}
