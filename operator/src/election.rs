//! Lets one of the operator's replicas work at a time.
//!
//! A deposed leader may go on for a moment. That wastes a few writes and does no harm, because
//! every write is conditional.

use std::pin::pin;
use std::time::Duration;

use futures::{Stream, StreamExt, future};
use k8s_openapi::api::coordination::v1::Lease;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client};
use kube_lease_manager::{LeaseManager, LeaseManagerBuilder, LeaseManagerError};
use tokio::time::{sleep, timeout};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Past this a replica that is stopping lets its lease run out.
const RELEASE_PATIENCE: Duration = Duration::from_secs(3);

/// The Lease, in the operator's own namespace, that the replicas compete for.
#[derive(Clone, Debug, clap::Args)]
pub struct Election {
    /// Work only while holding the Lease of this name. Without it, run no other replica.
    #[arg(long = "leader-lease", requires = "identity")]
    lease: Option<String>,
    /// This replica's name in the Lease.
    #[arg(long = "leader-identity")]
    identity: Option<String>,
    /// How long the others wait for a leader that has gone silent.
    #[arg(long = "leader-lease-seconds", default_value_t = 15)]
    #[arg(value_parser = clap::value_parser!(u64).range(4..=3600))]
    seconds: u64,
}

impl Election {
    /// Runs `work` afresh for each term as leader. Returns when `stop` or a run of `work` ends.
    pub async fn lead(self, client: Client, work: impl AsyncFn(), stop: impl Future<Output = ()>) {
        let mut stop = pin!(stop);
        let (Some(lease), Some(identity)) = (self.lease, self.identity) else {
            future::select(pin!(work()), stop).await;
            return;
        };
        let candidate = Candidate {
            client,
            lease,
            identity,
            seconds: self.seconds,
        };
        loop {
            tracing::info!("standing by");
            let manager = tokio::select! {
                manager = candidate.win() => manager,
                () = &mut stop => break,
            };
            tracing::info!("leading");
            tokio::select! {
                () = candidate.hold(&manager) => tracing::warn!("lost the lease"),
                () = work() => break,
                () = &mut stop => break,
            }
        }
        if !matches!(
            timeout(RELEASE_PATIENCE, candidate.resign()).await,
            Ok(Ok(()))
        ) {
            tracing::warn!("could not give up the lease; it will run out");
        }
    }
}

struct Candidate {
    client: Client,
    lease: String,
    identity: String,
    seconds: u64,
}

impl Candidate {
    async fn win(&self) -> LeaseManager {
        let mut holders = pin!(self.holders());
        holders.next().await;
        loop {
            // A manager sleeps until the lease that it saw runs out, so a release calls for a new one.
            let released = holders
                .as_mut()
                .any(|holder| future::ready(holder.is_none()));
            let elected = async {
                let manager = self.manager().await?;
                while !manager.changed().await? {}
                Ok(manager)
            };
            tokio::select! {
                _ = released => {}
                elected = elected => match elected {
                    Ok(manager) => return manager,
                    Err(error) => pause_after(&error).await,
                },
            }
        }
    }

    /// Renews the lease until it is lost. The watch tells of that even if a renewal hangs.
    async fn hold(&self, manager: &LeaseManager) {
        let renewing = async {
            loop {
                match manager.changed().await {
                    Ok(true) => {}
                    Ok(false) => return,
                    Err(error) => pause_after(&error).await,
                }
            }
        };
        let is_lost = |holder: Option<String>| holder.as_ref() != Some(&self.identity);
        let lost = (self.holders()).any(|holder| future::ready(is_lost(holder)));
        future::select(pin!(renewing), pin!(lost)).await;
    }

    /// Frees the lease if this replica has it, so that another takes over at once.
    async fn resign(&self) -> Result<(), LeaseManagerError> {
        self.manager().await?.release().await
    }

    async fn manager(&self) -> Result<LeaseManager, LeaseManagerError> {
        LeaseManagerBuilder::new(self.client.clone(), &self.lease)
            .with_namespace(self.client.default_namespace())
            .with_identity(&self.identity)
            .with_duration(self.seconds)
            // It is renewed when this much is left.
            .with_grace(self.seconds * 2 / 3)
            .build()
            .await
    }

    /// The holder now, and then after each change to the Lease.
    fn holders(&self) -> impl Stream<Item = Option<String>> + use<> {
        let leases = Api::<Lease>::default_namespaced(self.client.clone());
        let changes = watcher::watch_object(leases, &self.lease).default_backoff();
        changes.filter_map(|change| {
            let lease = change.inspect_err(|error| tracing::warn!("watching the lease: {error}"));
            future::ready(lease.ok().map(|lease| lease?.spec?.holder_identity))
        })
    }
}

async fn pause_after(error: &LeaseManagerError) {
    tracing::warn!("taking or renewing the lease: {error}");
    sleep(RETRY_PAUSE).await;
}
