//! Preemption and ageing.

use jiff::SignedDuration;
use serde_json::{Value, json};
use warmset_core::{Failure, Reason, Report};
use warmset_crds::{GpuMemory, Phase};

use super::cluster::Cluster;
use super::objects;
use crate::executor::write::Write;
use crate::meta::{Id, id};

const SLOW: Id = ("x", "slow");
const URGENT: Id = ("x", "urgent");
const FOREIGN: Id = ("y", "urgent");

/// A job that is known to fit.
pub fn at(priority: &str) -> Value {
    json!({"priority": priority, "model": {"uri": objects::MODEL, "gpuMemory": "1Gi"}})
}

/// One GPU, on which [`SLOW`] generates for ever.
fn occupied(priority: &str) -> Cluster {
    let mut cluster = Cluster::new(&["a"]);
    cluster.behaviour.outcome = None;
    let prompts = json!({"prompts": ["p0", "p1", "p2", "p3"]});
    let spec = json!({"priority": priority, "input": prompts, "retryLimit": 0});
    cluster.submit_with(SLOW, &spec);
    cluster.run_for(2);
    cluster
}

impl Cluster {
    pub fn preemptions(&self, job: Id) -> u32 {
        self.status(job).preemptions.unwrap_or(0)
    }

    pub fn notes(&self, reason: &str) -> Vec<&str> {
        let events = self.events.iter().filter(|event| event.reason == reason);
        events.map(|event| event.note.as_str()).collect()
    }

    fn prompts(&self) -> Vec<String> {
        let tasks = self.tasks.iter();
        (tasks.flat_map(|task| task.spec.work.prompts.clone())).collect()
    }
}

#[test]
fn it_takes_a_gap_of_two_levels() {
    for (running, waiting, preemptions) in [
        ("Normal", "Critical", 1),
        ("Normal", "High", 0),
        ("Low", "High", 1),
        ("Low", "Normal", 0),
        ("Background", "Normal", 1),
        ("High", "Critical", 0),
    ] {
        let mut cluster = occupied(running);
        cluster.submit_with(URGENT, &at(waiting));
        cluster.run_for(2);
        let found = cluster.preemptions(SLOW);
        assert_eq!(found, preemptions, "{waiting} against {running}");
    }
}

#[test]
fn an_inline_job_keeps_its_answers_through_two_preemptions_and_a_failure() {
    let mut cluster = occupied("Background");
    (cluster.jobs).edit(SLOW, |job| job.spec.retry_limit = Some(1));
    let worker = cluster.only_pod().metadata.uid;
    for (answered, left) in [(&[1][..], &["p0", "p2", "p3"][..]), (&[0, 2], &["p2"])] {
        cluster.behaviour.answered_when_preempted = Some(answered);
        cluster.submit_with(URGENT, &at("Critical"));
        cluster.run_for(1);
        assert_eq!(cluster.prompts(), ["question"]);
        assert_eq!(cluster.status(SLOW).requests.done(), 4 - left.len() as u64);
        cluster.jobs.remove(URGENT);
        cluster.settle();
        assert_eq!(cluster.prompts(), left);
    }
    assert_eq!(cluster.only_pod().metadata.uid, worker);
    assert_eq!(cluster.status(SLOW).retries, None);

    let failure = Failure::new(Reason::DeviceError, "it failed");
    cluster.behaviour.outcome = Some(Report::failed(failure));
    cluster.settle();
    cluster.behaviour.outcome = Some(objects::answered());
    cluster.run_to_end(SLOW);
    cluster.assert_job(SLOW, Phase::Succeeded, "Succeeded", "answered 4 of 4");
    let results = cluster.status(SLOW).results.iter();
    let answers: Vec<_> = results.map(|r| (r.index, r.text.as_deref())).collect();
    let wanted = [(0, "p0"), (1, "p1"), (2, "answer"), (3, "p3")];
    assert_eq!(answers, wanted.map(|(index, text)| (index, Some(text))));
}

#[test]
fn a_job_that_has_answered_everything_when_it_is_preempted_succeeds() {
    let mut cluster = occupied("Background");
    cluster.behaviour.answered_when_preempted = Some(&[0, 1, 2, 3]);
    cluster.submit_with(URGENT, &at("Critical"));
    cluster.run_for(1);
    cluster.assert_job(SLOW, Phase::Succeeded, "Succeeded", "answered 4 of 4");
}

#[test]
fn both_jobs_say_what_happened_and_no_name_leaves_its_namespace() {
    for (urgent, told) in [
        (URGENT, "Critical job urgent took a.0"),
        (FOREIGN, "a Critical job of another namespace took a.0"),
    ] {
        let mut cluster = occupied("Background");
        cluster.submit_with(urgent, &at("Critical"));
        cluster.run_for(1);
        assert_eq!(cluster.attempts(SLOW), ["a.0 Preempted"]);
        let kept = "what was finished is kept, and no retry is spent";
        assert_eq!(cluster.notes("Preempted"), [format!("{told}; {kept}")]);
        let why = &cluster.status(urgent).attempts[0].why;
        assert!(why.contains("it preempts Background work"), "{why}");
        assert_eq!(cluster.notes("Preempting"), [format!("took a.0: {why}")]);
    }
}

#[test]
fn the_gpu_reaches_another_namespace_whichever_write_the_operator_dies_after() {
    let mut cluster = occupied("Background");
    cluster.behaviour.answered_when_preempted = Some(&[3]);
    cluster.submit_with(FOREIGN, &at("Critical"));
    cluster.log.clear();
    for _ in 0..40 {
        cluster.restart_operator();
        cluster.now += SignedDuration::from_secs(1);
        let mut write = cluster.decide().pop();
        // A dry run stores nothing, so the operator must live to hear its answer.
        if let Some(dry_run) = write.take_if(|write| matches!(**write, Write::DryRun(..))) {
            let outcome = cluster.execute(&dry_run);
            cluster.answer(&dry_run, outcome);
            write = cluster.decide().pop();
        }
        if let Some(write) = write {
            cluster.execute(&write);
        }
        cluster.run_nodes();
    }
    assert_eq!(id(&cluster.only_pod()).0, "y");
    let created = cluster.log.iter().filter(|l| l.starts_with("create task"));
    assert_eq!(created.count(), 1, "{:#?}", cluster.log);
    assert_eq!(cluster.attempts(SLOW), ["a.0 Preempted"]);
    assert_eq!(cluster.status(SLOW).results.len(), 1);
}

#[test]
fn the_gpu_is_kept_for_a_job_whose_first_pod_is_refused_but_not_for_one_that_never_starts() {
    let refuses = |write: &Write| matches!(write, Write::CreatePod(pod) if id(&**pod).0 == "y");
    let mut cluster = occupied("Background");
    cluster.refuses = refuses;
    cluster.submit_with(FOREIGN, &at("Critical"));
    cluster.run_for(1);
    assert_eq!(cluster.attempts(FOREIGN), ["a.0 WorkerNotStarted"]);
    cluster.refuses = |_| false;
    cluster.run_for(5);
    assert_eq!(id(&cluster.only_pod()).0, "y");
    assert_eq!(cluster.attempts(SLOW), ["a.0 Preempted"]);

    let mut cluster = occupied("Background");
    cluster.refuses = refuses;
    cluster.submit_with(FOREIGN, &at("Critical"));
    cluster.run_for(200);
    assert_eq!(id(&cluster.only_pod()).0, "x");
    assert_eq!(cluster.preemptions(SLOW), 2);
}

#[test]
fn a_worker_that_does_not_stop_is_given_up_at_no_cost_in_retries() {
    let mut cluster = occupied("Background");
    cluster.behaviour.answered_when_preempted = None;
    cluster.submit_with(FOREIGN, &at("Critical"));
    cluster.run_for(29);
    assert_eq!(id(&cluster.only_pod()).0, "x");
    cluster.run_for(3);
    assert_eq!(id(&cluster.only_pod()).0, "y");
    assert_eq!(cluster.attempts(SLOW), ["a.0 Preempted"]);
}

#[test]
fn a_victim_whose_worker_goes_before_its_job_has_heard_why_spends_no_retry() {
    let mut cluster = occupied("Background");
    cluster.behaviour.answered_when_preempted = None;
    let [victim] = cluster.tasks.all().try_into().unwrap();
    cluster.submit_with(FOREIGN, &at("Critical"));
    cluster.refuses = |write| matches!(write, Write::SetStatus { .. });
    cluster.run_for(31);
    let lost = Report::failed(Failure::new(Reason::WorkerLost, "its socket closed"));
    (cluster.tasks).edit(id(&victim), |task| task.status = Some(lost));
    cluster.refuses = |_| false;
    cluster.run_for(40);
    assert_eq!(cluster.attempts(SLOW), ["a.0 Preempted"]);
}

#[test]
fn one_teams_jobs_that_cannot_preempt_do_not_keep_anothers_from_it() {
    let mut cluster = occupied("Background");
    for number in 0..100 {
        let model = json!({"uri": format!("hf://org/unmeasured-{number}")});
        let spec = json!({"priority": "Critical", "model": model});
        cluster.submit_with(("z", &format!("job-{number}")), &spec);
    }
    cluster.submit_with(FOREIGN, &at("High"));
    cluster.run_for(1);
    assert_eq!(cluster.preemptions(SLOW), 1);
}

#[test]
fn nothing_is_preempted_for_a_job_that_may_not_fit_or_could_not_run() {
    let mut cluster = occupied("Background");
    cluster.edit_status("a.0", |status| {
        status.memory = Some(GpuMemory {
            total_bytes: 16 << 30,
            free_bytes: 0,
            used_by_others_bytes: 0,
        });
    });
    let model = |uri, memory: Option<&str>| json!({"uri": uri, "gpuMemory": memory});
    let on_claim = model("pvc://absent/model", Some("1Gi"));
    for (name, field, value, message) in [
        ("new", "model", model("hf://org/new", None), "known to fit"),
        ("big", "model", model("hf://o/b", Some("17Gi")), "too small"),
        ("away", "placement", json!({"gpus": ["b.0"]}), "no GPU is"),
        ("claim", "model", on_claim, "absent"),
    ] {
        let mut spec = at("Critical");
        spec[field] = value;
        cluster.submit_with(("x", name), &spec);
        cluster.run_for(1);
        let shown = json!(cluster.status(("x", name)).conditions).to_string();
        assert!(shown.contains(message), "{shown}");
    }
    assert_eq!(cluster.preemptions(SLOW), 0);

    // That the model is in the GPU's memory is proof enough.
    cluster.restart_operator();
    cluster.submit_with(URGENT, &json!({"priority": "Critical"}));
    cluster.run_for(1);
    assert_eq!(cluster.preemptions(SLOW), 1);
}

#[test]
fn a_change_of_priority_acts_on_a_job_that_waits_and_on_one_that_runs() {
    let mut cluster = occupied("Low");
    cluster.submit_with(URGENT, &at("Normal"));
    cluster.patch(SLOW, &json!({"priority": "High"}));
    cluster.patch(URGENT, &json!({"priority": "Critical"}));
    cluster.run_for(1);
    assert_eq!(cluster.preemptions(SLOW), 0);
    cluster.patch(SLOW, &json!({"priority": "Normal"}));
    cluster.run_for(1);
    assert_eq!(cluster.preemptions(SLOW), 1);
    let [task] = cluster.tasks.all().try_into().unwrap();
    assert_eq!(task.spec.work.request_timeout_seconds, Some(1200));
}

#[test]
fn a_batch_is_preempted_once_by_a_whole_batch_and_repeats_no_request() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.storage.requests = 3000;
    cluster.submit_batch(SLOW, &json!({"priority": "Background", "retryLimit": 0}));
    cluster.run_for(8);
    cluster.submit_batch(FOREIGN, &at("Critical"));
    cluster.log.clear();
    cluster.run_to_end(FOREIGN);
    let until_published = (cluster.log.iter()).take_while(|l| !l.contains("y/urgent Succeeded"));
    let pods = until_published.filter(|line| line.starts_with("create pod y"));
    assert_eq!(pods.count(), 1, "{:#?}", cluster.log);

    cluster.run_to_end(SLOW);
    cluster.assert_job(SLOW, Phase::Succeeded, "Succeeded", "3000 of 3000");
    assert_eq!(cluster.preemptions(SLOW), 1);
    assert_eq!(cluster.notes("Preempting").len(), 1);
    assert_eq!(cluster.storage.answered["a.0"], 6000);
}

#[test]
fn a_range_that_preempts_is_not_taken_back_for_a_job_whose_turn_has_come() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.storage.requests = 30_000;
    cluster.submit_batch(FOREIGN, &at("Critical"));
    cluster.run_for(4);
    cluster.patch(FOREIGN, &json!({"suspend": true}));
    (
        cluster.behaviour.outcome,
        cluster.behaviour.answered_when_preempted,
    ) = (None, None);
    cluster.submit_with(SLOW, &json!({"priority": "Background"}));
    cluster.run_for(600);
    cluster.patch(FOREIGN, &json!({"suspend": false}));
    cluster.run_for(1);
    let preempting = |cluster: &Cluster| {
        let mut tasks = cluster.tasks.iter();
        tasks.find(|task| task.spec.preempts.is_some()).cloned()
    };
    let range = preempting(&cluster).filter(|task| task.range().is_some());
    assert!(range.is_some());

    cluster.submit_with(("y", "waiting"), &at("Critical"));
    cluster.run_for(20);
    assert_eq!(preempting(&cluster), range);
}

#[test]
fn a_job_does_not_age_while_it_is_suspended() {
    let mut cluster = occupied("Background");
    cluster.set("ageingSeconds", "10");
    cluster.submit_with(URGENT, &at("Critical"));
    cluster.run_for(1);
    cluster.patch(SLOW, &json!({"suspend": true}));
    cluster.run_for(60);
    cluster.jobs.remove(URGENT);
    cluster.patch(SLOW, &json!({"suspend": false}));
    cluster.run_for(1);
    cluster.submit_with(URGENT, &at("Normal"));
    cluster.run_for(1);
    assert_eq!(cluster.preemptions(SLOW), 2);
}

/// Keeps the only GPU under High jobs of 20 s, with this many seconds between one and the next, until
/// [`SLOW`] has ended. Returns how long that took.
fn seconds_under_high_load(cluster: &mut Cluster, gap_seconds: u32) -> u32 {
    cluster.set("ageingSeconds", "30");
    cluster.behaviour.run = SignedDuration::from_secs(20);
    let seconds = (0..3000).find(|second| {
        if second % (20 + gap_seconds) == 0 {
            cluster.submit_with(("y", &format!("high-{second}")), &at("High"));
        }
        cluster.run_for(1);
        cluster.jobs.get(SLOW).unwrap().phase() == Phase::Succeeded
    });
    seconds.expect("the Low job ends")
}

#[test]
fn under_endless_high_load_a_low_job_ages_and_is_then_left_to_finish() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.submit_with(("y", "backlog"), &at("High"));
    cluster.submit_with(SLOW, &at("Low"));
    let seconds = seconds_under_high_load(&mut cluster, 0);
    assert!((60..=120).contains(&seconds), "{seconds}");
    assert_eq!(cluster.preemptions(SLOW), 0);
}

#[test]
fn a_low_job_that_gets_only_the_gaps_between_high_ones_is_not_preempted_for_ever() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.submit_with(SLOW, &at("Low"));
    let seconds = seconds_under_high_load(&mut cluster, 3);
    assert!(seconds <= 90, "{seconds}");
    assert_eq!(cluster.preemptions(SLOW), 1);
}

#[test]
fn under_endless_high_load_a_low_batch_finishes() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.storage.requests = 300;
    cluster.submit_with(("y", "backlog"), &at("High"));
    cluster.submit_batch(SLOW, &at("Low"));
    seconds_under_high_load(&mut cluster, 0);
    assert_eq!(cluster.storage.answered["a.0"], 300);
}
