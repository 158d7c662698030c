//! Decides when to scan and trim the caches.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;
use tracing::{info, warn};

use super::eviction::{Disk, Usage};
use crate::api::{NamespaceEvent, Namespaces};
use crate::state_dir::Tenant;

/// A download grows without any message from its worker, so the disk is scanned at least this often.
pub const SCAN_INTERVAL: Duration = Duration::from_secs(10);
/// A download may be waiting for space, so the free space alone is checked much more often.
const SPACE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The least time between two scans, however often workers ask for one.
const MIN_SCAN_INTERVAL: Duration = Duration::from_millis(250);

/// What the rest of the plugin has of the cache manager.
pub struct CacheHandle {
    /// The result of the latest scan.
    pub usage: watch::Receiver<Usage>,
    /// Asks for another scan.
    pub rescan: Arc<Notify>,
}

pub struct CacheManager<N> {
    disk: Disk,
    namespaces: N,
    usage: watch::Sender<Usage>,
    rescan: Arc<Notify>,
    /// The caches whose namespaces may have been deleted.
    unverified: BTreeSet<Tenant>,
}

impl<N: Namespaces> CacheManager<N> {
    /// Returns after the first scan, so that a restart does not make the caches look empty.
    pub async fn start(disk: Disk, namespaces: N) -> (Self, CacheHandle) {
        let manager = Self {
            disk,
            namespaces,
            usage: watch::Sender::default(),
            rescan: Arc::default(),
            unverified: BTreeSet::new(),
        };
        manager.trim().await;
        let (usage, rescan) = (manager.usage.subscribe(), manager.rescan.clone());
        (manager, CacheHandle { usage, rescan })
    }

    pub async fn run(mut self, events: impl Stream<Item = NamespaceEvent>) -> Infallible {
        let mut events = pin!(events);
        let mut next_scan = pin!(sleep(SCAN_INTERVAL));
        loop {
            let is_due = tokio::select! {
                Some(event) = events.next() => self.mark_unverified(&event).await,
                () = self.rescan.notified() => true,
                () = &mut next_scan => true,
                () = sleep(SPACE_CHECK_INTERVAL) => self.needs_space().await,
            };
            if is_due {
                self.clear_orphans().await;
                self.trim().await;
                sleep(MIN_SCAN_INTERVAL).await;
                next_scan.set(sleep(SCAN_INTERVAL));
            }
        }
    }

    /// If eviction has already failed to free enough, a full disk waits for the next regular scan.
    async fn needs_space(&self) -> bool {
        let can_help = self.usage.borrow().shortfall_bytes == 0;
        let check = move |disk: &Disk| {
            (can_help && disk.space().shortfall_bytes(0) > 0) || !disk.requests().is_empty()
        };
        self.on_disk(check).await
    }

    /// Returns whether the event concerns a cache on this node.
    async fn mark_unverified(&mut self, event: &NamespaceEvent) -> bool {
        let mut tenants = self.on_disk(Disk::tenants).await;
        if let NamespaceEvent::Deleted(name) = event {
            tenants.retain(|tenant| tenant.namespace == *name);
        }
        let concerns_any = !tenants.is_empty();
        self.unverified.extend(tenants);
        concerns_any
    }

    /// A cache stays unverified until the API server has said whether its namespace exists.
    async fn clear_orphans(&mut self) {
        while let Some(tenant) = self.unverified.first().cloned() {
            let namespace = tenant.namespace.clone();
            match self.namespaces.uid(&namespace).await {
                Ok(uid) if uid.as_ref() == Some(&tenant.uid) => {}
                Ok(_) => match self.on_disk(move |disk| disk.clear(&tenant)).await {
                    Ok(()) => info!(namespace, "cleared the cache of a deleted namespace"),
                    Err(error) => warn!(namespace, "cannot clear the cache: {error}"),
                },
                Err(error) => return warn!(namespace, "cannot read the namespace: {error:#}"),
            }
            self.unverified.pop_first();
        }
    }

    /// Each warning is logged when its problem begins.
    async fn trim(&self) {
        let usage = self.on_disk(Disk::trim).await;
        let (excess_bytes, shortfall_bytes) = (usage.excess_bytes, usage.shortfall_bytes);
        let before = self.usage.send_replace(usage);
        if excess_bytes > 0 && before.excess_bytes == 0 {
            warn!("the models in use take {excess_bytes} bytes more than devicePlugin.cacheBudget");
        }
        if shortfall_bytes > 0 && before.shortfall_bytes == 0 {
            warn!(
                "the disk is {shortfall_bytes} bytes short of devicePlugin.minFreeDiskPercent and \
                 no cached model can be evicted, so this node refuses downloads"
            );
        }
    }

    async fn on_disk<T: Send + 'static>(&self, act: impl FnOnce(&Disk) -> T + Send + 'static) -> T {
        let disk = self.disk.clone();
        let acting = tokio::task::spawn_blocking(move || act(&disk));
        acting.await.expect("work on the disk does not panic")
    }
}
