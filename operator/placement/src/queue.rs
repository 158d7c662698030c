//! Whose turn it is.
//!
//! Namespaces take turns, so that one's backlog cannot starve another: first the one that keeps the
//! fewest GPUs busy, then the one served longest ago. Within a namespace the oldest job goes first.
//!
//! That alone could starve a job that can use few GPUs, since its namespace's later jobs spend the
//! namespace's turns on the others. So an overdue job that has just been overtaken goes before all.
//!
//! Last come the batches that want one GPU more, those that have the fewest first.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use foldhash::HashMap;

use crate::{Learner, Snapshot, Time};

pub struct Queue {
    /// Each job's creation time and index, oldest last.
    overtaken: Vec<(Time, usize)>,
    lines: BinaryHeap<Reverse<Line>>,
    /// Each batch's GPUs, creation time and index, the first in turn last.
    growing: Vec<(usize, Time, usize)>,
}

/// One namespace's jobs. Its fields are in the order in which they rank it.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Line {
    busy_gpus: usize,
    last_served: Option<Time>,
    /// Each job's creation time and index, oldest first.
    jobs: VecDeque<(Time, usize)>,
}

impl Queue {
    pub fn new(snapshot: &Snapshot, learner: &Learner, now: Time) -> Self {
        let (mut overtaken, mut growing) = (Vec::new(), Vec::new());
        let mut lines: HashMap<&str, Line> = HashMap::default();
        for (index, job) in snapshot.jobs.iter().enumerate() {
            if let Some(holds @ 1..) = job.holds {
                growing.push((holds, job.created, index));
            } else if job.is_overdue(now) && learner.was_overtaken(job) {
                overtaken.push((job.created, index));
            } else {
                let line = lines.entry(job.namespace).or_default();
                line.jobs.push_back((job.created, index));
            }
        }
        overtaken.sort_unstable_by_key(|&job| Reverse(job));
        growing.sort_unstable_by_key(|&job| Reverse(job));
        let running = snapshot.gpus.iter().filter_map(|gpu| gpu.tasks.first());
        // A load ahead is no job's, so it does not count against its namespace.
        for task in running.filter(|task| task.size > 0) {
            lines
                .entry(task.namespace)
                .and_modify(|line| line.busy_gpus += 1);
        }
        let ranked = lines.into_iter().map(|(namespace, mut line)| {
            line.last_served = snapshot.last_served.get(namespace).copied();
            line.jobs.make_contiguous().sort_unstable();
            Reverse(line)
        });
        Self {
            overtaken,
            lines: ranked.collect(),
            growing,
        }
    }

    /// The index of the job whose turn it is.
    pub fn peek(&self) -> Option<usize> {
        let in_line = || self.lines.peek()?.0.jobs.front();
        let first = (self.overtaken.last().or_else(in_line)).map(|&(_, index)| index);
        first.or_else(|| self.growing.last().map(|&(.., index)| index))
    }

    /// Ends that job's turn, with the time if it was given a GPU.
    pub fn advance(&mut self, served: Option<Time>) {
        if self.overtaken.pop().is_some() {
            return;
        }
        let Some(Reverse(mut line)) = self.lines.pop() else {
            self.growing.pop();
            return;
        };
        line.jobs.pop_front();
        if served.is_some() {
            line.busy_gpus += 1;
            line.last_served = served;
        }
        if !line.jobs.is_empty() {
            self.lines.push(Reverse(line));
        }
    }
}
