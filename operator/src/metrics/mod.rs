//! What the operator tells Prometheus.
//!
//! Every replica answers a scrape, and only the leader counts. So a sum over the replicas is right.
//! [`usage`] and [`outcomes`] count what happens. [`gauges`] shows the current state.

mod gauges;
mod outcomes;
mod usage;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;
use prometheus_client::registry::Registry;
use warmset_telemetry::{Monitored, Page};

pub use self::gauges::Fleet;
use self::gauges::Gauges;
use self::outcomes::Outcomes;
use self::usage::Accounts;

/// Namespaces beyond this many are counted together, under a name that none can have.
const MAX_NAMESPACES: usize = 4096;
const OTHERS: &str = "_other";

/// The metrics last as long as the process, through all its terms as leader.
pub struct Metrics {
    registry: Registry,
    accounts: Mutex<Accounts>,
    outcomes: Outcomes,
    gauges: Mutex<Gauges>,
    is_ready: AtomicBool,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("warmset");
        Self {
            accounts: Accounts::new(registry.sub_registry_with_prefix("usage")).into(),
            outcomes: Outcomes::new(&mut registry),
            gauges: Mutex::default(),
            is_ready: AtomicBool::new(false),
            registry,
        }
    }
}

impl Metrics {
    pub fn mark_ready(&self) {
        self.is_ready.store(true, Ordering::Relaxed);
    }

    pub(crate) fn render(&self, now: Timestamp) -> String {
        self.accounts().advance(now);
        let mut page = Page::new("operator");
        self.gauges().describe(&mut page, now);
        page.finish(Some(&self.registry))
    }

    fn accounts(&self) -> MutexGuard<'_, Accounts> {
        self.accounts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn gauges(&self) -> MutexGuard<'_, Gauges> {
        self.gauges.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Monitored for Metrics {
    fn metrics(&self) -> String {
        self.render(Timestamp::now())
    }

    fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Relaxed)
    }
}

/// Counts for one term as leader.
#[derive(Default)]
pub struct Meter(pub Arc<Metrics>);

/// When the term ends, another replica reports the gauges and counts the idle time.
impl Drop for Meter {
    fn drop(&mut self) {
        self.0.accounts().end_term();
        *self.0.gauges() = Gauges::default();
    }
}
