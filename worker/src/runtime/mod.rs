//! An external runtime: its server, and the requests that are sent to it.
//!
//! ```text
//! memory ─budget─▶ launch ─▶ server ─▶ log
//!                              ▲
//! Call ─▶ service ─────────────┴─▶ client ─HTTP on loopback─▶ the server's process
//!          └─ window, in_flight, clock
//! ```
//!
//! The `service` stands where the built-in engine does. It takes requests while it has room, and gives
//! each one back exactly once, with an answer or a reason, however often the server dies meanwhile.

mod call;
mod client;
mod clock;
mod fault;
mod in_flight;
mod launch;
mod lines;
mod log;
mod memory;
mod server;
mod service;
mod start;
mod tasks;
mod window;

pub use self::call::{Answer, Draft, Ended, Refusal};
pub use self::launch::{Budget, Launch};
pub use self::memory::{Meter, max_offload_bytes};
pub use self::service::{Service, Stopped};
