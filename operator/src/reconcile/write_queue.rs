//! Collects one decision's writes, so that those that move work go first.

use std::collections::HashSet;

use super::view::View;
use crate::executor::write::Write;

/// The most writes that may await an answer. It must keep the API server busy between two decisions.
const MAX_OUTSTANDING: usize = 512;
/// Chores fill the line only this far, so that an urgent write never waits behind many.
const MAX_OUTSTANDING_CHORES: usize = 128;
/// Beside urgent writes this many chores always go, so that none is put off for ever.
const LEAST_CHORES: usize = 4;

/// Drops a write whose object has one outstanding. What is left out is decided afresh next time.
pub struct WriteQueue<'a> {
    view: View<'a>,
    outstanding: usize,
    urgent: Vec<Write>,
    chores: Vec<Write>,
}

impl<'a> WriteQueue<'a> {
    pub fn new(view: View<'a>) -> Self {
        Self {
            view,
            outstanding: view.expectations.unanswered(),
            urgent: Vec::new(),
            chores: Vec::new(),
        }
    }

    /// How many more writes [`Self::push`] would take.
    pub fn capacity(&self) -> usize {
        MAX_OUTSTANDING.saturating_sub(self.outstanding + self.urgent.len())
    }

    /// A write that moves work on. Says whether it will be made.
    pub fn push(&mut self, write: Write) -> bool {
        let is_taken = self.capacity() > 0 && self.allows(&write);
        if is_taken {
            self.urgent.push(write);
        }
        is_taken
    }

    /// A write that no work waits for. It is not even drafted unless there is room.
    pub fn chore(&mut self, draft: impl FnOnce() -> Option<Write>) {
        if self.chores.len() < self.room_for_chores().max(LEAST_CHORES) {
            let write = draft().filter(|write| self.allows(write));
            self.chores.extend(write);
        }
    }

    pub fn finish(mut self) -> Vec<Write> {
        let least = LEAST_CHORES.min(self.urgent.len());
        self.chores.truncate(self.room_for_chores().max(least));
        if !self.chores.is_empty() {
            let mut taken: HashSet<_> = self.urgent.iter().map(Write::target).collect();
            self.chores.retain(|chore| taken.insert(chore.target()));
        }
        self.urgent.append(&mut self.chores);
        self.urgent
    }

    fn room_for_chores(&self) -> usize {
        MAX_OUTSTANDING_CHORES.saturating_sub(self.outstanding + self.urgent.len())
    }

    fn allows(&self, write: &Write) -> bool {
        !(self.view.expectations).blocks(&write.target(), self.view.clock.now)
    }
}

impl Extend<Write> for WriteQueue<'_> {
    fn extend<I: IntoIterator<Item = Write>>(&mut self, writes: I) {
        for write in writes {
            self.push(write);
        }
    }
}
