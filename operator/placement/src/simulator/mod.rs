//! Replays a trace through the real planner, on a model of the operator and its workers.
//!
//! ```text
//! Trace ─▶ replay ── arrivals, reports, what each GPU shows ─▶ control ─▶ plan()
//!            ▲                                                    │
//!            └───────────────────── orders ───────────────────────┘
//! ```
//!
//! Only `replay` and `worker` hold the trace. `control` is given a job when it arrives and its
//! times when it has finished, and no type that crosses to it can hold a run time before then.
//!
//! A worker runs one task at a time, and a load occupies its GPU. Every load takes the same time:
//! the host-memory tier, which makes some real loads quicker, is not modelled. Nor are a batch's first
//! and last steps, and a range is committed only when it ends.

mod batch;
mod cluster;
mod control;
mod outcome;
mod replay;
mod status;
mod trace;
mod worker;

pub use self::cluster::{Cluster, Error, Hardware, Strategy};
pub use self::outcome::{Activity, Replay, Span, Summary};
pub use self::replay::replay;
pub use self::trace::{BatchSize, Request, Synthetic, Trace};
