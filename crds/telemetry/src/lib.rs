//! Logs, metrics and probes. Every Warmset program has a [`Log`]. The operator and the device
//! plugin also have an `Endpoint`, which answers probes and serves a `Page` of metrics.

#[cfg(feature = "endpoint")]
mod endpoint;
mod log;
#[cfg(feature = "endpoint")]
mod page;

#[cfg(feature = "endpoint")]
pub use endpoint::{Endpoint, Monitored};
pub use log::{Log, plain_line};
#[cfg(feature = "endpoint")]
pub use page::{Labels, Page};
