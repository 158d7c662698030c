//! Whose turn it is.
//!
//! Namespaces take turns, so that one's backlog cannot starve another: first the one that keeps the
//! fewest GPUs busy, then the one served longest ago. Within a namespace the oldest job goes first.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use foldhash::HashMap;

use crate::{Snapshot, Time};

pub struct Queue(BinaryHeap<Reverse<Line>>);

/// One namespace's jobs. Its fields are in the order in which they rank it.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Line {
    busy_gpus: usize,
    last_served: Option<Time>,
    /// Each job's creation time and index, oldest first.
    jobs: VecDeque<(Time, usize)>,
}

impl Queue {
    pub fn new(snapshot: &Snapshot) -> Self {
        let mut lines: HashMap<&str, Line> = HashMap::default();
        for (index, job) in snapshot.jobs.iter().enumerate() {
            let line = lines.entry(job.namespace).or_default();
            line.jobs.push_back((job.created, index));
        }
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
        Self(ranked.collect())
    }

    /// The index of the job whose turn it is.
    pub fn peek(&self) -> Option<usize> {
        let Reverse(line) = self.0.peek()?;
        line.jobs.front().map(|&(_, index)| index)
    }

    /// Ends that job's turn, with the time if it was given a GPU.
    pub fn advance(&mut self, served: Option<Time>) {
        let Some(Reverse(mut line)) = self.0.pop() else {
            return;
        };
        line.jobs.pop_front();
        if served.is_some() {
            line.busy_gpus += 1;
            line.last_served = served;
        }
        if !line.jobs.is_empty() {
            self.0.push(Reverse(line));
        }
    }
}
