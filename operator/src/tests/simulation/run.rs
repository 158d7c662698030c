//! One run: the storm, the calm after it, and the dice that drive both.

use std::fmt;

use jiff::{SignedDuration, Timestamp};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::faults::Fault;
use super::host::Host;
use super::operators::Operators;
use super::promises::Truth;
use super::users;
use crate::meta::id;
use crate::tests::cluster::Cluster;

const STEPS: usize = 1000;
/// Less than the operator waits for a watch to show one of its writes.
const MAX_LAG: SignedDuration = SignedDuration::from_secs(25);
/// Far more than any run needs once its faults are fixed.
const MAX_CALM_ROUNDS: usize = 5000;

/// The dice and the log.
pub struct Fate {
    rng: ChaCha8Rng,
    /// When the run began, if it is logged.
    start: Option<Timestamp>,
    /// No further fault comes, and nothing dawdles.
    pub is_calm: bool,
}

impl Fate {
    pub fn below(&mut self, end: usize) -> usize {
        self.rng.random_range(0..end)
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    /// Never once it is calm.
    pub fn strikes_one_in(&mut self, count: usize) -> bool {
        !self.is_calm && self.one_in(count)
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }

    pub fn any<T>(&mut self, items: impl Iterator<Item = T>) -> Option<T> {
        self.take_any(&mut items.collect())
    }

    pub fn take_any<T>(&mut self, items: &mut Vec<T>) -> Option<T> {
        (!items.is_empty()).then(|| items.remove(self.below(items.len())))
    }

    pub fn note(&self, now: Timestamp, who: &str, what: fmt::Arguments) {
        if let Some(start) = self.start {
            let seconds = now.duration_since(start).as_secs_f64();
            println!("{seconds:>8.1} s  {who:<11} {what}");
        }
    }
}

pub struct Run {
    pub fate: Fate,
    pub cluster: Cluster,
    pub operators: Operators,
    pub hosts: Vec<Host>,
    pub truth: Truth,
    /// The kinds that this run has.
    pub faults: Vec<Fault>,
    /// Whether it has jobs that need several GPUs.
    pub is_wide: bool,
    caught_up: Timestamp,
}

impl Run {
    pub fn new(seed: u64, is_logged: bool) -> Self {
        let mut cluster = Cluster::new(&[]);
        users::create_claim(&mut cluster);
        let mut fate = Fate {
            rng: ChaCha8Rng::seed_from_u64(seed),
            start: is_logged.then_some(cluster.now),
            is_calm: false,
        };
        let rarity = fate.pick(&[1, 2, 4, 8]);
        let faults: Vec<_> = (Fault::ALL.into_iter().filter(|_| fate.one_in(rarity))).collect();
        fate.note(cluster.now, "seed", format_args!("{seed} has {faults:?}"));
        let mut truth = Truth::default();
        if faults.contains(&Fault::TightQuota) && fate.one_in(2) {
            cluster.set_quota("x", Some(0));
            truth.is_x_shut_out = true;
        }
        let is_wide = fate.one_in(2);
        if is_wide {
            users::create_runtime(&mut cluster);
        }
        Self {
            is_wide,
            hosts: Host::fleet(&mut cluster, &mut fate, is_wide),
            operators: Operators::new(&mut fate),
            truth,
            caught_up: cluster.now,
            fate,
            cluster,
            faults,
        }
    }

    pub fn play(mut self) -> Self {
        for _ in 0..STEPS {
            self.step();
        }
        self.note("fate", format_args!("everything is fixed"));
        self.fate.is_calm = true;
        self.fix_all();
        self.end_other_pods();
        self.resume_all();
        self.come_to_rest();
        self.check_outcomes();
        match self.fate.below(4) {
            0 if self.is_wide => self.check_wide_job_does_not_starve(),
            1 if self.is_wide => self.check_xid_moves_wide_job(),
            _ => {}
        }

        self.note("user", format_args!("deletes every job"));
        for job in self.cluster.jobs.all() {
            self.cluster.jobs.remove(id(&job));
        }
        self.come_to_rest();
        self.check_nothing_is_left();
        self
    }

    pub fn note(&self, who: &str, what: fmt::Arguments) {
        self.fate.note(self.cluster.now, who, what);
    }

    fn step(&mut self) {
        match self.fate.below(1000) {
            0..220 => self.deliver_some(),
            220..330 => self.decide(),
            330..460 => self.send_one(),
            460..560 => self.answer_one(),
            560..600 => self.operators.switch(&mut self.cluster),
            600..800 => {
                let host = self.fate.below(self.hosts.len());
                self.step_host(host, false);
            }
            800..840 => drop(self.round()),
            840..850 => self.move_other_pod(),
            850..945 => self.wait_millis(&[50, 300, 1000, 2500]),
            945..952 => self.wait_millis(&[11_000, 11_000, 35_000, 70_000, 700_000]),
            952..954 => self.lull(),
            954..964 => self.submit(),
            964..972 => self.meddle(),
            972..990 => {
                if let Some(fault) = self.fate.any(self.faults.iter().copied()) {
                    self.inject(fault);
                }
            }
            _ => self.fix_one(),
        }
    }

    fn wait_millis(&mut self, choices: &[i64]) {
        let then = self.cluster.now + SignedDuration::from_millis(self.fate.pick(choices));
        if self.faults.contains(&Fault::EndlessLag) {
            self.truth.may_be_misled = true;
        } else if then > self.caught_up + MAX_LAG {
            self.settle_operator();
            self.caught_up = then;
        }
        self.cluster.now = then;
    }

    fn step_host(&mut self, host: usize, wholly: bool) -> bool {
        if self.fate.one_in(2) {
            self.schedule_waiting_pod(host);
        }
        let (cluster, fate, truth) = (&mut self.cluster, &mut self.fate, &mut self.truth);
        let moved = self.hosts[host].step(cluster, fate, truth, wholly);
        self.check_leases();
        self.check_kubelets_choices();
        self.check_workers(host);
        moved
    }

    /// Every part takes a turn, with no lag. Says whether any did something.
    pub fn round(&mut self) -> bool {
        let mut moved = false;
        for host in 0..self.hosts.len() {
            moved |= self.step_host(host, true);
        }
        self.catch_up() || moved
    }

    /// One operator alone has the time to say what holds each job up.
    fn lull(&mut self) {
        self.stop_second_leader();
        // Past the longest that a write which has failed holds up the next.
        for seconds in [0, 33, 1] {
            self.cluster.now += SignedDuration::from_secs(seconds);
            self.settle_operator();
        }
        self.check_every_job_has_a_reason();
        self.check_no_worker_is_stuck();
        self.check_no_set_is_half_held();
    }

    /// Runs until nothing moves and nobody has set an alarm.
    fn come_to_rest(&mut self) {
        for _ in 0..MAX_CALM_ROUNDS {
            if self.round() {
                self.cluster.now += SignedDuration::from_millis(250);
                continue;
            }
            let alarms = self.hosts.iter().filter_map(Host::alarm);
            let alarm = alarms.fold(self.cluster.operator.alarm, Timestamp::min);
            if alarm == Timestamp::MAX {
                return;
            }
            self.cluster.now = self.cluster.now.max(alarm);
        }
        panic!(
            "the cluster never comes to rest: {:?}",
            self.cluster.log.last()
        );
    }
}
