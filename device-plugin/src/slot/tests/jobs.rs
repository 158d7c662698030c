//! Deleted jobs, crashed workers, and workers of the previous release.

use warmset_core::{Stage, Work};
use warmset_wire::{TaskId, ToPlugin};

use super::{A_WHILE, Rig, at, finished, gpu, range};

fn running_a_range() -> Rig {
    let mut rig = Rig::warm(gpu("GPU-a"));
    rig.create_task_for("team", "first", range("job"));
    assert_eq!(rig.step(), ["assign first"]);
    rig
}

fn greet_in_protocol_3(rig: &mut Rig) {
    let tasks = vec![TaskId("first".to_owned())];
    rig.receive(ToPlugin::Hello { protocol: 3, tasks });
}

fn has(done: &[String], start: &str) -> bool {
    done.iter().any(|step| step.starts_with(start))
}

#[test]
fn a_working_folder_is_discarded_only_once_its_job_is_known_to_be_deleted() {
    let mut rig = running_a_range();
    assert!(rig.state.session_mut(0).relay.take_deleted().is_none());
    rig.delete_task("first");
    let task = rig.state.session_mut(0).relay.take_deleted().unwrap();
    assert_eq!(rig.wait(A_WHILE), ["cancel first"]);
    rig.state.session_mut(0).job_deleted(task);
    assert_eq!(rig.step(), ["discard job"]);
}

#[test]
fn a_task_that_had_finished_is_no_reason_to_look_for_its_job() {
    let mut rig = running_a_range();
    rig.report("first", finished());
    rig.step();
    rig.delete_task("first");
    assert!(rig.state.session_mut(0).relay.take_deleted().is_none());
}

#[test]
fn no_other_worker_and_no_older_one_is_told_to_discard() {
    for is_older in [false, true] {
        let mut rig = running_a_range();
        rig.delete_task("first");
        let task = rig.state.session_mut(0).relay.take_deleted().unwrap();
        if is_older {
            greet_in_protocol_3(&mut rig);
        } else {
            rig.lease(Some("other"));
            rig.hello(&[]);
        }
        rig.state.session_mut(0).job_deleted(task);
        assert!(!has(&rig.wait(A_WHILE), "discard"));
    }
}

#[test]
fn the_last_report_of_a_worker_that_hangs_up_is_stored_at_once() {
    let mut rig = running_a_range();
    rig.report("first", at(Stage::Generating, 0));
    assert!(!has(&rig.step(), "first"));
    rig.state.session_mut(0).disconnected(rig.now);
    assert!(has(&rig.step(), "first Generating"));
}

#[test]
fn an_isolated_range_shares_its_worker_with_no_other() {
    let mut rig = running_a_range();
    let isolated = Work {
        isolated: true,
        ..range("job")
    };
    rig.create_task_for("team", "second", isolated);
    assert!(!has(&rig.step(), "assign"));
    rig.report("first", finished());
    assert!(has(&rig.step(), "assign second"));
    rig.create_task_for("team", "third", range("job"));
    assert!(!has(&rig.step(), "assign"));
    rig.report("second", finished());
    assert!(has(&rig.step(), "assign third"));
}

#[test]
fn a_worker_of_protocol_3_finishes_every_task_through_an_upgrade() {
    let mut rig = running_a_range();
    let dated = Work {
        job_created_seconds: Some(1),
        ..range("job")
    };
    rig.create_task_for("team", "second", dated);
    rig.restart();
    greet_in_protocol_3(&mut rig);
    assert_eq!(rig.step(), ["assign second"]);

    for name in ["first", "second"] {
        let line = format!(
            r#"{{"report":{{"task":"{name}","report":{{"stage":"Finished","requests":{{"total":9,"completed":9,"failed":0}},"batch":{{"skipped":0,"concurrency":4}}}}}}}}"#
        );
        rig.receive(warmset_wire::decode(line.as_bytes()).unwrap());
        assert!(has(&rig.step(), &format!("acknowledge {name}")));
    }
    let reports = rig.tasks.iter().filter_map(|task| task.status.clone());
    let ends: Vec<_> = (reports.map(|it| (it.requests.completed, it.failure))).collect();
    assert_eq!(ends, [(9, None), (9, None)]);
    assert_eq!(rig.gpu_status().broken_worker, None);
}
