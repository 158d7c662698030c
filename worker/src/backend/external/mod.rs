//! An external runtime as a back end: a server that speaks OpenAI's protocol, run as a child process.
//!
//! ```text
//! loader ─▶ launch (command line) ─▶ server (process) ─▶ log, diagnosis
//!                                       ▲
//! request ─▶ supervisor ────────────────┴─▶ client ─▶ HTTP on loopback
//!             └─ in_flight, concurrency, timer
//! ```

mod client;
mod concurrency;
mod diagnosis;
mod executor;
mod in_flight;
mod launch;
mod loader;
mod log;
mod request;
mod server;
mod supervisor;
mod timer;

pub use self::loader::Loader;
