//! The operators' watches and writes, each of which takes its own time.

use std::mem;
use std::sync::Arc;

use warmset_crds::condition::COMPLETE;

use super::run::{Fate, Run};
use crate::executor::write::{Outcome, Write};
use crate::meta::id;
use crate::tests::cluster::{Cluster, KINDS, Operator};

pub struct Operators {
    /// That of the cluster's operator.
    wire: Wire,
    /// A second operator that believes it leads. The two take turns at being the cluster's.
    second_leader: Option<(Operator, Wire)>,
    /// Each kind as often as its watch is quick.
    watch_odds: Vec<usize>,
    started: usize,
}

/// What is on its way between one operator and the API server.
struct Wire {
    name: String,
    unlisted: Vec<usize>,
    unsent: Vec<Arc<Write>>,
    unanswered: Vec<(Arc<Write>, Outcome)>,
}

impl Wire {
    fn new(number: usize) -> Self {
        Self {
            name: format!("operator {number}"),
            unlisted: (0..KINDS).collect(),
            unsent: Vec::new(),
            unanswered: Vec::new(),
        }
    }
}

impl Operators {
    pub fn new(fate: &mut Fate) -> Self {
        Self {
            wire: Wire::new(1),
            second_leader: None,
            watch_odds: (0..KINDS)
                .flat_map(|kind| vec![kind; fate.pick(&[1, 8, 8])])
                .collect(),
            started: 1,
        }
    }

    pub fn switch(&mut self, cluster: &mut Cluster) {
        if let Some((operator, wire)) = &mut self.second_leader {
            mem::swap(operator, &mut cluster.operator);
            mem::swap(wire, &mut self.wire);
        }
    }

    fn start(&mut self) -> (Operator, Wire) {
        self.started += 1;
        (Operator::default(), Wire::new(self.started))
    }
}

impl Run {
    fn note_operator(&self, what: std::fmt::Arguments) {
        self.note(&self.operators.wire.name, what);
    }

    pub fn crash_operator(&mut self) {
        self.note_operator(format_args!("crashes"));
        (self.cluster.operator, self.operators.wire) = self.operators.start();
    }

    pub fn start_second_leader(&mut self) {
        if self.operators.second_leader.is_none() {
            self.note_operator(format_args!("goes on beside a new leader"));
            self.operators.second_leader = Some(self.operators.start());
            self.truth.may_be_misled = true;
        }
    }

    pub fn stop_second_leader(&mut self) {
        if let Some((_, wire)) = self.operators.second_leader.take() {
            self.note(&wire.name, format_args!("stops"));
        }
    }

    pub fn break_watch(&mut self) {
        let (kind, unlisted) = (self.fate.below(KINDS), &mut self.operators.wire.unlisted);
        if !unlisted.contains(&kind) {
            unlisted.push(kind);
        }
    }

    pub fn deliver_some(&mut self) {
        let kind = self.fate.pick(&self.operators.watch_odds);
        for _ in 0..self.fate.pick(&[1, 2, 10]) {
            self.deliver(kind);
        }
    }

    fn deliver(&mut self, kind: usize) -> bool {
        let unlisted = &mut self.operators.wire.unlisted;
        if !unlisted.contains(&kind) {
            return self.cluster.deliver(kind);
        }
        unlisted.retain(|&other| other != kind);
        self.cluster.relist(kind);
        true
    }

    pub fn decide(&mut self) {
        let writes = self.cluster.decide();
        self.check_limits(&writes);
        for write in writes {
            self.check_decision(&write);
            self.allow_for_late_start(&write);
            self.operators.wire.unsent.push(write);
        }
    }

    pub fn send_one(&mut self) {
        if let Some(write) = self.fate.take_any(&mut self.operators.wire.unsent) {
            let timeout = || Outcome::Unknown("timed out".to_owned());
            let outcome = match self.fate.below(20) {
                0 => {
                    self.note_operator(format_args!("loses its request to {write}"));
                    timeout()
                }
                1 => {
                    self.execute(&write);
                    self.note_operator(format_args!("loses the reply to that"));
                    timeout()
                }
                _ => self.execute(&write),
            };
            self.operators.wire.unanswered.push((write, outcome));
        }
    }

    pub fn answer_one(&mut self) {
        if let Some((write, outcome)) = self.fate.take_any(&mut self.operators.wire.unanswered) {
            self.cluster.answer(&write, outcome);
        }
    }

    fn execute(&mut self, write: &Write) -> Outcome {
        let outcome = self.cluster.execute(write);
        match (&outcome, write) {
            (Outcome::Written, Write::SetStatus { job, status, .. }) => {
                let shown = status.conditions.iter().find(|c| c.type_ == COMPLETE);
                let message = shown.map_or("", |shown| &shown.message);
                self.note_operator(format_args!("{write}: {message}"));
                self.check_status(job, self.cluster.jobs.get(id(&**job)).unwrap());
                self.note_wide_attempts(job, status);
            }
            (Outcome::Written, _) => self.note_operator(format_args!("{write}")),
            _ => self.note_operator(format_args!("cannot {write}: {outcome:?}")),
        }
        self.check_leases();
        outcome
    }

    /// The operator sees all there is to see, and its writes all arrive. Says whether it wrote.
    pub fn catch_up(&mut self) -> bool {
        for kind in 0..KINDS {
            while self.deliver(kind) {}
        }
        self.decide();
        let Wire {
            unsent, unanswered, ..
        } = &mut self.operators.wire;
        let (unsent, mut unanswered) = (mem::take(unsent), mem::take(unanswered));
        unanswered.extend(unsent.into_iter().map(|write| {
            let outcome = self.execute(&write);
            (write, outcome)
        }));
        let moved = !unanswered.is_empty();
        for (write, outcome) in unanswered {
            self.cluster.answer(&write, outcome);
        }
        moved
    }

    pub fn settle_operator(&mut self) {
        let settles = (0..1000).any(|_| !self.catch_up());
        assert!(
            settles,
            "the operator never stops writing: {:?}",
            self.cluster.log.last()
        );
    }
}
