//! Seeded runs in which watches lag, writes are late or lost, pods die and the operator restarts.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::SignedDuration;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use warmset_crds::Phase;

use super::cluster::{Cluster, KINDS};
use super::objects;
use crate::ledger::Outcome;
use crate::table::id;
use crate::worker;
use crate::write::Write;

const SEEDS: u64 = 100;
const STEPS: usize = 1500;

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
    let mut retried = 0;
    for seed in 0..SEEDS {
        let mut chaos = Chaos {
            seed,
            rng: ChaCha8Rng::seed_from_u64(seed),
            cluster: Cluster::new(&["a", "b"]),
            unsent: Vec::new(),
            unanswered: Vec::new(),
            submitted: 0,
        };
        for _ in 0..STEPS {
            chaos.step();
            chaos.check_leases();
        }
        chaos.calm_down();
        chaos.check_end();
        let jobs = chaos.cluster.jobs.all();
        retried += jobs.iter().filter(|job| job.attempts().len() > 1).count();
    }
    assert!(retried > 0, "no fault ever met a running job");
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
            920..970 => cluster.now += SignedDuration::from_millis(300),
            970..980 => {
                self.submitted += 1;
                let namespace = ["x", "y"][rng.random_range(0..2)];
                cluster.submit((namespace, &format!("job-{}", self.submitted)));
            }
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
            let ledger = &mut self.cluster.world.ledger;
            ledger.finish(&write.target(), outcome, self.cluster.now);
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

    fn calm_down(&mut self) {
        while !self.unsent.is_empty() || !self.unanswered.is_empty() {
            self.send();
            self.answer();
        }
        self.cluster.run_for(120);
    }

    fn check_end(&self) {
        let (seed, cluster) = (self.seed, &self.cluster);
        for job in cluster.jobs.all() {
            let status = job.status.unwrap_or_default();
            if status.phase == Phase::Failed {
                assert_eq!(status.attempts.len(), 4, "seed {seed}");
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
    }
}
