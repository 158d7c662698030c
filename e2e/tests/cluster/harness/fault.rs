//! Something that a scenario broke on purpose.

use std::panic::{self, AssertUnwindSafe};
use std::thread;

/// Fixes what was broken when it is dropped, however the scenario ends.
#[must_use = "dropping it ends the fault"]
pub struct Fault(Option<Box<dyn FnOnce()>>);

impl Fault {
    pub fn until_dropped(fix: impl FnOnce() + 'static) -> Self {
        Self(Some(Box::new(fix)))
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        if let Some(fix) = self.0.take() {
            // A second panic would abort the whole suite, and hide the first.
            if thread::panicking() {
                panic::catch_unwind(AssertUnwindSafe(fix)).ok();
            } else {
                fix();
            }
        }
    }
}
