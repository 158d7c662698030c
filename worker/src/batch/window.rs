//! Puts answers that finish in any order back into the order of their requests.

use std::collections::VecDeque;

/// While one slow request holds up the output, later ones go on until their lines fill this much.
const MAX_WAITING_BYTES: usize = 64 << 20;

/// Output lines from the oldest that is unwritten to the newest that has a place.
#[derive(Default)]
pub struct Window {
    first: u64,
    places: VecDeque<Option<String>>,
    waiting_bytes: usize,
}

impl Window {
    /// Keeps the next place in the output, and returns its position.
    pub fn reserve(&mut self) -> u64 {
        let position = self.first + self.places.len() as u64;
        self.places.push_back(None);
        position
    }

    /// Fills a place that was reserved.
    pub fn fill(&mut self, position: u64, line: String) {
        let offset = usize::try_from(position - self.first).expect("the place is in the window");
        self.waiting_bytes += line.len();
        self.places[offset] = Some(line);
    }

    /// The next line of the output, if it is ready.
    pub fn pop(&mut self) -> Option<String> {
        let line = self.places.front_mut()?.take()?;
        self.places.pop_front();
        self.first += 1;
        self.waiting_bytes -= line.len();
        Some(line)
    }

    pub fn is_full(&self) -> bool {
        self.waiting_bytes >= MAX_WAITING_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_lines_wait_for_an_earlier_one_and_only_up_to_the_bound() {
        let mut window = Window::default();
        let (slow, fast) = (window.reserve(), window.reserve());
        window.fill(fast, "a".repeat(MAX_WAITING_BYTES));
        assert_eq!(window.pop(), None);
        assert!(window.is_full());

        window.fill(slow, "first".into());
        assert_eq!(window.pop().as_deref(), Some("first"));
        assert_eq!(window.pop().map(|line| line.len()), Some(MAX_WAITING_BYTES));
        assert!(!window.is_full());
        assert_eq!(window.reserve(), 2);
    }
}
