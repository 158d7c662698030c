//! A job whose worker cannot start takes nothing from other jobs, and runs once it can.

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use serde_json::{Value, from_value, json};
use warmset_crds::Phase;

use super::cluster::Cluster;
use super::objects;
use super::priority::at;
use super::profiles::create_claim;
use crate::executor::write::Write;
use crate::meta::{Id, created, id};
use crate::pod::check_pod::is_check;
use crate::pod::pod_status;

const JOB: Id = ("team", "job");
const SECOND: Id = ("team", "second");
const OTHER: Id = ("other", "job");

type Obstacle = fn(&Pod) -> Option<PodStatus>;

/// The status of the pods of namespace `team`. Others start as usual.
fn ours(pod: &Pod, status: Value) -> Option<PodStatus> {
    (id(pod).0 == "team").then(|| from_value(status).unwrap())
}

fn waiting(reason: &str) -> Value {
    let state = json!({"waiting": {"reason": reason, "message": "the cause"}});
    json!(objects::pod_status("Pending", &state))
}

fn with_init(phase: &str, state: &Value) -> Value {
    let mut status = waiting("PodInitializing");
    status["phase"] = phase.into();
    status["initContainerStatuses"] = json!([{"name": "injected", "state": state}]);
    status
}

fn on_claim() -> Value {
    json!({"model": {"uri": "pvc://data/model"}})
}

fn pinned(gpu: &str) -> Value {
    json!({"placement": {"gpus": [gpu]}})
}

impl Cluster {
    pub fn count_writes(&self, start: &str) -> usize {
        self.log.iter().filter(|l| l.starts_with(start)).count()
    }

    /// Gives each GPU an idle worker of namespace `other`, which stays for good.
    fn warm_up(&mut self) {
        self.set("workerIdleSeconds", "1000000");
        for gpu in self.gpus.all() {
            let name = format!("warm-{}", self.jobs.version());
            self.submit_with(("other", &name), &pinned(id(&gpu).1));
            self.settle();
            self.assert_job(("other", &name), Phase::Succeeded, "Succeeded", "");
        }
        self.log.clear();
    }
}

#[test]
fn jobs_that_cannot_start_give_up_every_gpu_once_and_run_when_they_can() {
    let cases: [(Obstacle, u32, &str); 6] = [
        (
            |p| ours(p, waiting("CreateContainerConfigError")),
            5,
            "the cause",
        ),
        (|p| ours(p, waiting("ImagePullBackOff")), 5, "the cause"),
        (|p| ours(p, waiting("ContainerCreating")), 15, "PVC data"),
        (
            |p| ours(p, with_init("Pending", &json!({"running": {}}))),
            15,
            "injected",
        ),
        (
            |p| {
                ours(
                    p,
                    with_init(
                        "Pending",
                        &json!({"waiting": {"reason": "CrashLoopBackOff"}}),
                    ),
                )
            },
            5,
            "CrashLoopBackOff",
        ),
        (
            |p| {
                ours(
                    p,
                    with_init("Failed", &json!({"terminated": {"exitCode": 7}})),
                )
            },
            0,
            "injected, that exited with code 7",
        ),
    ];
    for (obstacle, seconds, words) in cases {
        let mut cluster = Cluster::new(&["a", "b"]);
        create_claim(&mut cluster, "ReadWriteMany", &[]);
        cluster.behaviour.obstacle = obstacle;
        for (job, gpu) in [(JOB, "a.0"), (SECOND, "b.0")] {
            cluster.submit_with(job, &on_claim());
            cluster.patch(job, &pinned(gpu));
        }
        cluster.settle();
        cluster.submit(OTHER);
        cluster.run_for(seconds);
        cluster.assert_job(OTHER, Phase::Succeeded, "Succeeded", "");

        cluster.warm_up();
        cluster.run_for(700);
        cluster.restart_operator();
        cluster.run_for(100);
        for job in [JOB, SECOND] {
            cluster.assert_job(job, Phase::Pending, "WorkerStuck", "without a GPU");
        }
        assert_eq!(cluster.count_writes("create task"), 0, "{words}");
        assert_eq!(cluster.count_writes("delete pod other/"), 0, "{words}");
        assert!(
            cluster
                .notes("WorkerStuck")
                .iter()
                .any(|note| note.contains(words)),
            "{words}"
        );

        cluster.behaviour.obstacle = |_| None;
        cluster.run_for(60);
        for job in [JOB, SECOND] {
            cluster.assert_job(job, Phase::Succeeded, "Succeeded", "");
            assert_eq!(cluster.status(job).retries, None);
        }
        assert!(!cluster.pods.iter().any(is_check));
    }
}

#[test]
fn a_check_has_the_workers_secret_and_no_gpu_and_goes_with_its_job() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.behaviour.obstacle = |pod| ours(pod, waiting("CreateContainerConfigError"));
    cluster.submit_with(JOB, &json!({"secretName": "keys"}));
    cluster.run_for(10);
    let container = &json!(cluster.only_pod().spec)["containers"][0];
    assert_eq!(container["envFrom"][0]["secretRef"]["name"], "keys");
    assert_eq!(container["resources"]["limits"], json!({"memory": "128Mi"}));
    assert_eq!(container["args"], json!(["--version"]));
    cluster.jobs.remove(JOB);
    cluster.settle();
    cluster.assert_empty();
}

#[test]
fn a_pod_that_stays_unschedulable_gives_up_its_gpu() {
    let mut cluster = Cluster::new(&["a"]);
    create_claim(&mut cluster, "ReadWriteMany", &[]);
    cluster.refuses = |write| matches!(write, Write::UngatePod(_));
    cluster.submit_with(JOB, &on_claim());
    cluster.settle();
    let refusal = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    cluster.pods.edit(id(&cluster.only_pod()), |pod| {
        pod.spec.as_mut().unwrap().scheduling_gates = None;
        pod.status = from_value(json!({"conditions": [refusal]})).unwrap();
    });
    cluster.submit(OTHER);
    cluster.run_for(15);
    cluster.assert_job(OTHER, Phase::Succeeded, "Succeeded", "");
}

#[test]
fn a_job_does_not_wait_for_a_check_that_has_no_room() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.behaviour.obstacle = |pod| ours(pod, waiting("CreateContainerConfigError"));
    cluster.submit(JOB);
    cluster.run_for(10);
    cluster.behaviour.obstacle = |_| None;
    let refusal = json!({
        "type": "PodScheduled", "status": "False", "reason": "Unschedulable",
        "message": "0/1 nodes are available: 1 Insufficient cpu.",
    });
    cluster.pods.edit(id(&cluster.only_pod()), |check| {
        check.spec.as_mut().unwrap().node_name = None;
        check.status = from_value(json!({"conditions": [refusal]})).unwrap();
    });
    cluster.run_for(5);
    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
}

#[test]
fn a_pod_that_a_webhook_gates_or_gives_a_missing_config_map_gives_up_its_gpu() {
    fn add(pod: &mut Pod, field: &str, item: &Value) {
        if id(pod).0 == "team" {
            let mut spec = json!(pod.spec);
            spec[field] = json!([item]);
            pod.spec = from_value(spec).unwrap();
        }
    }
    let gate: fn(&mut Pod) = |pod| add(pod, "schedulingGates", &json!({"name": "a.example/queue"}));
    let volume: fn(&mut Pod) = |pod| {
        let volume = json!({"name": "added", "configMap": {"name": "roots"}});
        add(pod, "volumes", &volume);
    };
    for (webhook, words) in [(gate, "a.example/queue"), (volume, "ConfigMap roots")] {
        let mut cluster = Cluster::new(&["a"]);
        cluster.mutates = webhook;
        cluster.behaviour.obstacle = |pod| ours(pod, waiting("ContainerCreating"));
        cluster.submit(JOB);
        cluster.settle();
        cluster.submit(OTHER);
        cluster.run_for(15);
        cluster.assert_job(OTHER, Phase::Succeeded, "Succeeded", "");
        cluster.run_for(200);
        cluster.assert_job(JOB, Phase::Pending, "WorkerStuck", words);
        assert_eq!(cluster.attempts(JOB).len(), 1);

        cluster.mutates = |_| {};
        cluster.behaviour.obstacle = |_| None;
        cluster.run_for(60);
        cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
    }
}

#[test]
fn a_job_leaves_a_node_that_cannot_pull_its_image() {
    let mut cluster = Cluster::new(&["a", "b"]);
    cluster.behaviour.obstacle = |pod| {
        ours(pod, waiting("ErrImagePull"))
            .filter(|_| pod_status::gpus_of(pod).any(|gpu| gpu == "a.0"))
    };
    cluster.submit(JOB);
    cluster.run_for(7);
    assert_eq!(
        cluster.attempts(JOB),
        ["a.0 WorkerNotStarted", "b.0 Succeeded"]
    );
}

#[test]
fn a_slow_pull_is_left_to_finish_and_a_slow_mount_is_tried_only_twice() {
    for (fields, seconds, attempts) in [(json!({}), 500, 1), (on_claim(), 100, 2)] {
        let mut cluster = Cluster::new(&["a"]);
        create_claim(&mut cluster, "ReadWriteMany", &[]);
        cluster.behaviour.start = SignedDuration::from_secs(seconds);
        cluster.submit_with(JOB, &fields);
        cluster.run_for(500);
        cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
        assert_eq!(cluster.attempts(JOB).len(), attempts);
    }
}

#[test]
fn a_task_that_has_not_started_is_preempted_even_by_a_job_that_may_not_fit() {
    let obstacles: [Obstacle; 2] = [
        |pod| ours(pod, waiting("ContainerCreating")),
        |pod| ours(pod, waiting("CreateContainerConfigError")),
    ];
    for (obstacle, is_batch) in obstacles
        .into_iter()
        .flat_map(|it| [(it, false), (it, true)])
    {
        let mut cluster = Cluster::new(&["a"]);
        cluster.behaviour.obstacle = obstacle;
        if is_batch {
            cluster.submit_batch(JOB, &at("Background"));
        } else {
            cluster.submit_with(JOB, &at("Background"));
        }
        cluster.run_for(1);
        cluster.submit_with(OTHER, &json!({"priority": "Critical"}));
        cluster.settle();
        cluster.assert_job(OTHER, Phase::Succeeded, "Succeeded", "");
    }
}

#[test]
fn workers_that_kubelet_refuses_evict_others_less_and_less_often() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.behaviour.obstacle =
        |pod| ours(pod, json!({"phase": "Failed", "reason": "OutOfmemory"}));
    for number in 0..5 {
        cluster.submit(("team", &format!("job-{number}")));
    }
    cluster.run_for(30);
    cluster.warm_up();
    cluster.run_for(300);
    assert_eq!(cluster.count_writes("delete pod other/"), 0);
    cluster.assert_job(
        ("team", "job-0"),
        Phase::Pending,
        "WorkerStuck",
        "OutOfmemory",
    );

    cluster.behaviour.obstacle = |_| None;
    cluster.run_for(1500);
    cluster.assert_job(("team", "job-0"), Phase::Succeeded, "Succeeded", "");
}

#[test]
fn a_job_whose_pod_is_refused_evicts_and_preempts_nothing() {
    for is_busy in [false, true] {
        let mut cluster = Cluster::new(&["a"]);
        cluster.warm_up();
        if is_busy {
            cluster.behaviour.outcome = None;
            cluster.submit_with(OTHER, &at("Background"));
            cluster.run_for(1);
        }
        cluster.set_quota("team", Some(0));
        cluster.submit_with(JOB, &at("Critical"));
        cluster.run_for(300);
        cluster.assert_job(JOB, Phase::Pending, "WorkerRefused", "exceeded quota");
        assert_eq!(cluster.count_writes("create task team/"), 0);
        assert_eq!(cluster.count_writes("delete pod"), 0);

        cluster.set_quota("team", None);
        cluster.run_for(30);
        assert_eq!(id(&cluster.only_pod()).0, "team");
    }
}

#[test]
fn a_cancelled_batch_whose_pod_is_refused_ends_and_evicts_nothing() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.submit_batch(JOB, &json!({}));
    cluster.run_for(10);
    cluster.patch(JOB, &json!({"suspend": true}));
    cluster.settle();
    cluster.warm_up();
    cluster.set_quota("team", Some(0));
    cluster.patch(JOB, &json!({"cancel": true}));
    cluster.run_for(30);
    cluster.assert_job(JOB, Phase::Pending, "WorkerRefused", "exceeded quota");
    cluster.run_for(90);
    cluster.assert_job(JOB, Phase::Failed, "Cancelled", "exceeded quota");
    assert_eq!(cluster.count_writes("delete pod"), 0);
}

#[test]
fn a_check_lets_go_of_a_claim_that_a_healthy_worker_is_about_to_mount() {
    for mode in ["ReadWriteOnce", "ReadWriteOncePod"] {
        let mut cluster = Cluster::new(&["a", "b"]);
        create_claim(&mut cluster, mode, &[]);
        cluster.behaviour.obstacle = |pod| {
            let status = ours(pod, waiting("CreateContainerConfigError"));
            status.filter(|_| pod_status::profile_of(pod).secret_name.is_some())
        };
        cluster.behaviour.start = SignedDuration::from_secs(5);
        cluster.submit_with(JOB, &on_claim());
        cluster.patch(JOB, &json!({"secretName": "keys"}));
        cluster.run_for(10);
        assert!(is_check(&cluster.only_pod()));
        cluster.submit_with(SECOND, &on_claim());
        cluster.run_for(1);
        assert!(!is_check(&cluster.only_pod()), "{mode}");
        cluster.run_for(10);
        cluster.assert_job(SECOND, Phase::Succeeded, "Succeeded", "");
        assert!(cluster.pods.iter().any(is_check), "{mode}");
    }
}

#[test]
fn an_init_container_has_its_time_after_a_slow_pull() {
    let mut cluster = Cluster::new(&["a"]);
    cluster.behaviour.obstacle = |pod| ours(pod, waiting("PodInitializing"));
    cluster.submit(JOB);
    cluster.run_for(20);
    cluster.behaviour.obstacle = |pod| {
        let started = created(pod) + SignedDuration::from_secs(20);
        let state = json!({"running": {"startedAt": started.to_string()}});
        ours(pod, with_init("Pending", &state))
    };
    cluster.run_for(10);
    cluster.behaviour.obstacle = |_| None;
    cluster.settle();
    assert_eq!(cluster.attempts(JOB), ["a.0 Succeeded"]);
}

#[test]
fn no_room_is_made_on_a_full_node_for_a_pod_that_is_refused() {
    let mut cluster = super::profiles::four_gpus();
    cluster.nodes.edit(("", "a"), |node| {
        let offers = node.status.as_mut().unwrap().allocatable.as_mut().unwrap();
        offers.insert("memory".to_owned(), from_value(json!("1Gi")).unwrap());
    });
    cluster.submit_with(OTHER, &pinned("a.0"));
    cluster.settle();
    cluster.set_quota("team", Some(0));
    cluster.submit_with(JOB, &pinned("a.1"));
    cluster.run_for(10);
    assert_eq!(id(&cluster.only_pod()).0, "other");
    cluster.set_quota("team", None);
    cluster.run_for(10);
    cluster.assert_job(JOB, Phase::Succeeded, "Succeeded", "");
}

#[test]
fn a_quota_of_one_pod_costs_others_one_worker_and_runs_every_job() {
    let mut cluster = Cluster::new(&["a", "b", "c"]);
    cluster.warm_up();
    cluster.set_quota("team", Some(1));
    cluster.behaviour.run = SignedDuration::from_secs(100);
    let names = ["p", "q", "r", "s"];
    for (name, secret) in names.into_iter().zip(["one", "one", "two", "one"]) {
        cluster.submit_with(("team", name), &json!({"secretName": secret}));
    }
    cluster.run_for(410);
    for name in names {
        assert_eq!(cluster.attempts(("team", name)), ["a.0 Succeeded"]);
    }
    assert_eq!(cluster.count_writes("delete pod other/"), 1);
}

#[test]
fn an_idle_worker_or_a_check_gives_up_the_quota_that_its_teams_job_needs() {
    for is_stuck in [false, true] {
        let mut cluster = Cluster::new(&["a", "b"]);
        cluster.set_quota("team", Some(1));
        if is_stuck {
            cluster.behaviour.obstacle = |pod| {
                let status = ours(pod, waiting("CreateContainerConfigError"));
                status.filter(|_| !pod_status::profile_of(pod).is_plain())
            };
        }
        cluster.submit_with(JOB, &pinned("a.0"));
        cluster.patch(JOB, &json!({"secretName": "keys"}));
        cluster.run_for(10);
        cluster.submit_with(SECOND, &pinned("b.0"));
        cluster.run_for(10);
        cluster.assert_job(SECOND, Phase::Succeeded, "Succeeded", "");
    }
}

#[test]
fn only_a_job_that_evicts_a_worker_costs_a_dry_run() {
    let mut cluster = Cluster::new(&["a"]);
    for (job, dry_runs) in [(JOB, 0), (SECOND, 0), (OTHER, 1)] {
        cluster.submit(job);
        cluster.settle();
        assert_eq!(cluster.count_writes("dry-run"), dry_runs);
    }
}

#[test]
fn three_teams_on_two_gpus_spend_at_most_a_quarter_of_the_time_switching() {
    const JOBS_EACH: usize = 40;
    const START_SECONDS: usize = 3;
    for policy in ["Fastest", "LeastLoaded"] {
        let mut cluster = Cluster::new(&["a", "b"]);
        cluster.set("defaultPolicy", policy);
        cluster.behaviour.start = SignedDuration::from_secs(START_SECONDS.try_into().unwrap());
        cluster.behaviour.run = SignedDuration::from_secs(1);
        for number in 0..JOBS_EACH {
            for team in ["x", "y", "z"] {
                cluster.submit((team, &format!("job-{number}")));
            }
        }
        let mut seconds = 0;
        while cluster
            .jobs
            .iter()
            .any(|job| job.phase() != Phase::Succeeded)
        {
            cluster.run_for(1);
            seconds += 1;
            if seconds == 25 {
                let mut attempts = cluster.jobs.iter().filter(|job| id(*job).0 == "z");
                assert!(
                    attempts.any(|job| job.phase() == Phase::Succeeded),
                    "{policy}"
                );
            }
        }
        // Each GPU's first start is no switch.
        let switching = (cluster.count_writes("create pod") - 2) * START_SECONDS;
        assert!(
            4 * switching <= 2 * seconds,
            "{policy}: {switching} s of {seconds} s"
        );
    }
}
