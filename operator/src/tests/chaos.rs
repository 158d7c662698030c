//! Seeded runs in which watches lag, writes are late or lost, pods die and the operator restarts,
//! while jobs of every policy come and the settings change.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::SignedDuration;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;
use warmset_core::Policy;
use warmset_crds::Phase;

use super::cluster::{Cluster, KINDS};
use super::objects;
use crate::ledger::Outcome;
use crate::table::id;
use crate::worker;
use crate::write::Write;

const SEEDS: u64 = 60;
const STEPS: usize = 2500;

struct Chaos {
    seed: u64,
    rng: ChaCha8Rng,
    cluster: Cluster,
    unsent: Vec<Arc<Write>>,
    unanswered: Vec<(Arc<Write>, Outcome)>,
    submitted: usize,
}

#[test]
fn the_promises_hold_under_lag_loss_and_restarts() {
    let (mut retried, mut log) = (0, Vec::new());
    for seed in 0..SEEDS {
        let mut chaos = Chaos {
            seed,
            rng: ChaCha8Rng::seed_from_u64(seed),
            cluster: Cluster::new(&["a", "b", "c"]),
            unsent: Vec::new(),
            unanswered: Vec::new(),
            submitted: 0,
        };
        chaos.cluster.nodes.edit(("", "c"), |node| {
            node.spec = serde_json::from_value(json!({"taints": [taint()]})).unwrap();
        });
        for _ in 0..STEPS {
            chaos.step();
            chaos.check_leases();
            chaos.check_tasks();
        }
        chaos.calm_down();
        chaos.check_end();
        let jobs = chaos.cluster.jobs.all();
        retried += jobs.iter().filter(|job| job.attempts().len() > 1).count();
        log.append(&mut chaos.cluster.log);
    }
    for step in ["/warmset-load-", "add tolerations", "delete job"] {
        assert!(log.iter().any(|line| line.contains(step)), "no {step}");
    }
    assert!(retried > 0, "no fault ever met a running job");
}

fn taint() -> serde_json::Value {
    json!({"key": "spot", "effect": "NoSchedule"})
}

fn pick<T: Copy>(rng: &mut ChaCha8Rng, items: &[T]) -> T {
    items[rng.random_range(0..items.len())]
}

fn take_any<T>(rng: &mut ChaCha8Rng, items: &mut Vec<T>) -> Option<T> {
    (!items.is_empty()).then(|| items.remove(rng.random_range(0..items.len())))
}

impl Chaos {
    fn step(&mut self) {
        let (rng, cluster) = (&mut self.rng, &mut self.cluster);
        match rng.random_range(0..1000) {
            0..400 => drop(cluster.deliver(rng.random_range(0..KINDS))),
            400..550 => self.unsent.extend(cluster.decide()),
            550..700 => self.send(),
            700..850 => self.answer(),
            850..920 => cluster.run_nodes(),
            920..962 => cluster.now += SignedDuration::from_millis(300),
            962..964 => cluster.set("workerIdleSeconds", pick(rng, &["0", "3", "600", "soon"])),
            964..966 => cluster.set("defaultPolicy", &pick(rng, &Policy::ALL).to_string()),
            966..980 => self.submit(),
            980..985 => cluster.relist(rng.random_range(0..KINDS)),
            985..990 => {
                self.unsent.clear();
                self.unanswered.clear();
                cluster.restart_operator();
            }
            990..995 => {
                take_any(rng, &mut cluster.pods.all()).map(|pod| cluster.delete_pod(&pod));
            }
            995..998 => {
                take_any(rng, &mut cluster.jobs.all()).map(|job| cluster.jobs.remove(id(&job)));
            }
            _ => {
                take_any(rng, &mut cluster.tasks.all()).map(|task| cluster.tasks.remove(id(&task)));
            }
        }
    }

    fn submit(&mut self) {
        let rng = &mut self.rng;
        let policy = rng.random_bool(0.5).then(|| pick(rng, &Policy::ALL));
        let expression = (policy == Some(Policy::Custom)).then(|| pick(rng, &["1.0", "1 +"]));
        let pins: &[&str] = pick(rng, &[&[][..], &[], &[], &["a.0"], &["b.0", "c.0"]]);
        let tolerations = Vec::from_iter(rng.random_bool(0.3).then(taint));
        let fields = json!({
            "model": {"uri": pick(rng, &["hf://org/p", "hf://org/p", "hf://org/q"])},
            "placement": {
                "policy": policy,
                "expression": expression,
                "gpus": pins,
                "tolerations": tolerations,
            },
            "ttlSecondsAfterFinished": rng.random_bool(0.2).then_some(2),
        });
        self.submitted += 1;
        let job = (
            pick(rng, &["x", "x", "y"]),
            &*format!("job-{}", self.submitted),
        );
        self.cluster.submit_with(job, &fields);
    }

    fn send(&mut self) {
        let Some(write) = take_any(&mut self.rng, &mut self.unsent) else {
            return;
        };
        let timeout = Outcome::Unknown("timed out".to_owned());
        let outcome = match self.rng.random_range(0..20) {
            0 => timeout,
            1 => {
                self.cluster.execute(&write);
                timeout
            }
            _ => self.cluster.execute(&write),
        };
        self.unanswered.push((write, outcome));
    }

    fn answer(&mut self) {
        if let Some((write, outcome)) = take_any(&mut self.rng, &mut self.unanswered) {
            self.cluster.answer(&write, outcome);
        }
    }

    /// A pod that may be running holds its GPU's lease, so no GPU has two.
    fn check_leases(&self) {
        let pods = self.cluster.pods.all();
        for pod in pods.iter().filter(|pod| worker::occupies_gpu(pod)) {
            let gpu = self.cluster.gpus.get(("", worker::gpu_of(pod).unwrap()));
            let holder = gpu.unwrap().spec.holder.as_ref();
            let holder = holder.map(|h| (h.namespace.as_str(), h.pod.as_str()));
            assert_eq!(holder, Some(id(pod)), "seed {}", self.seed);
        }
    }

    /// Each job's task is where its placement allows.
    fn check_tasks(&self) {
        for task in self.cluster.tasks.all() {
            let owner = &task.metadata.owner_references.as_ref().unwrap()[0];
            let Some(job) = self.cluster.jobs.get((id(&task).0, &owner.name)) else {
                continue;
            };
            let placement = job.spec.placement.as_ref().unwrap();
            let is_pinned = placement.gpus.contains(&task.spec.gpus[0]);
            let is_tolerated = task.spec.node != "c" || !placement.tolerations.is_empty();
            assert!(is_pinned || placement.gpus.is_empty(), "seed {}", self.seed);
            assert!(is_tolerated, "seed {}", self.seed);
        }
    }

    fn calm_down(&mut self) {
        while !self.unsent.is_empty() || !self.unanswered.is_empty() {
            self.send();
            self.answer();
        }
        self.cluster.run_for(120);
    }

    fn check_end(&mut self) {
        let (seed, cluster) = (self.seed, &mut self.cluster);
        for job in cluster.jobs.all() {
            assert_eq!(job.spec.ttl_seconds_after_finished, None, "seed {seed}");
            let is_malformed = job.spec.placement.unwrap().expression.as_deref() == Some("1 +");
            let status = job.status.unwrap_or_default();
            if is_malformed || status.phase == Phase::Failed {
                assert_eq!(status.phase, Phase::Failed, "seed {seed}");
                assert!(is_malformed || status.attempts.len() >= 4, "seed {seed}");
                continue;
            }
            assert_eq!(status.phase, Phase::Succeeded, "seed {seed}");
            assert_eq!(status.usage, objects::answered().usage, "seed {seed}");
        }
        assert_eq!(cluster.tasks.all(), [], "seed {seed}");
        let holders = (cluster.gpus.all().into_iter()).filter_map(|gpu| gpu.spec.holder);
        let pods = (cluster.pods.all().into_iter()).filter_map(|pod| pod.metadata.name);
        let leased: HashSet<_> = holders.map(|holder| holder.pod).collect();
        assert_eq!(leased, pods.collect(), "seed {seed}");

        cluster.set("workerIdleSeconds", "600");
        cluster.now += SignedDuration::from_secs(600);
        cluster.settle();
        cluster.assert_empty();
        assert_eq!(cluster.operator.alarm, jiff::Timestamp::MAX, "seed {seed}");
    }
}
