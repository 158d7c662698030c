//! All that passes between the operator and the workers.

use std::collections::VecDeque;

use warmset_core::Range;

use crate::time::Time;

/// A task, as both sides know it.
#[derive(Clone, Debug)]
pub struct Order {
    pub gpu: usize,
    pub model: usize,
    /// The request's number. A prefetch has none.
    pub job: Option<usize>,
    /// Which of its job's tasks it is, from 1.
    pub number: u32,
    /// The part of a batch that it answers.
    pub range: Option<Range>,
    pub evict: Vec<usize>,
}

impl Order {
    /// As [`Task::size`](crate::Task::size).
    pub fn size(&self) -> u64 {
        self.range.map_or(self.job.is_some().into(), Range::len)
    }
}

/// What a GPU's status and tasks show.
#[derive(Clone, Debug, Default)]
pub struct Status {
    pub has_worker: bool,
    /// Least recently used first.
    pub resident: Vec<usize>,
    pub tasks: VecDeque<Order>,
    /// When the first task began, and whether it began cold.
    pub since: Time,
    pub cold: bool,
}

/// What a finished task says.
pub struct Report {
    pub order: Order,
    pub start: Option<Time>,
    pub load: Option<Time>,
    pub run: Time,
}
