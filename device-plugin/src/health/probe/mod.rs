//! Tests whether a GPU has recovered from a fault.
//!
//! A pass shows that the driver answers for the GPU and has no memory repair pending, that a context
//! opens and a kernel runs, and that most of the memory stores each bit both ways with no error
//! event. The probe takes only seconds, so it cannot find faults that need heat or sustained load.

mod command;
mod memory;
mod runner;

pub use command::probe;
pub use runner::run_probe;
