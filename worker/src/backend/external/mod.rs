//! An external runtime as a back end: a server that speaks OpenAI's protocol, run as a child process.
//!
//! ```text
//! loader ─┬▶ plan (memory, context) ─▶ quantization
//!         ├▶ pool (sleep, wake, evict) ─▶ resident, gpus
//!         ├▶ parsers, adapter
//!         └▶ launch (command line) ─▶ startup ─▶ server (process) ─▶ log, diagnosis
//!                                                  ▲
//! request ─▶ media ─▶ supervisor ──────────────────┴─▶ client ─▶ HTTP on loopback ─▶ response
//!                      └─ in_flight, concurrency, timer
//! ```

mod adapter;
mod client;
mod compile_cache;
mod concurrency;
mod diagnosis;
mod executor;
mod gpus;
mod in_flight;
mod launch;
mod loader;
mod log;
mod media;
mod parsers;
mod plan;
mod pool;
mod quantization;
mod request;
mod resident;
mod response;
mod server;
mod startup;
mod supervisor;
mod timer;

pub use self::loader::Loader;
