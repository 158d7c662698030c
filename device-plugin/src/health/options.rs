//! The command-line flags for health.

use std::num::ParseIntError;
use std::time::Duration;

use clap::builder::TypedValueParser;

use super::xid;

#[derive(clap::Args)]
pub struct Options {
    /// The XIDs that do not make a GPU unhealthy, separated by commas.
    #[arg(long, default_value = xid::DEFAULT_IGNORED, value_parser = parse_xids)]
    // The full path stops clap from treating each XID as an argument, so the list may be empty.
    pub ignored_xids: ::std::vec::Vec<u64>,
    #[command(flatten)]
    pub timeouts: Timeouts,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Timeouts {
    /// How long a device stays Degraded after three failed tasks in a row.
    #[arg(long = "degraded-seconds", default_value = "60", value_parser = seconds())]
    pub degraded: Duration,
    /// The time from a hardware fault to the GPU's first probe, and between probes.
    #[arg(long = "probe-seconds", default_value = "60", value_parser = seconds())]
    pub probe: Duration,
    /// How long a worker may make no progress before it counts as hung.
    #[arg(long = "watchdog-seconds", default_value = "300", value_parser = seconds())]
    pub watchdog: Duration,
}

pub fn parse_xids(list: &str) -> Result<Vec<u64>, ParseIntError> {
    list.split_terminator(',').map(str::parse).collect()
}

fn seconds() -> impl TypedValueParser<Value = Duration> {
    (clap::value_parser!(u64).range(1..=86_400)).map(Duration::from_secs)
}
