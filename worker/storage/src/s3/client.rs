//! Makes blocking requests to one bucket, and tries them again while its server is away.

use std::pin::pin;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ClientOptions, HeaderMap, HeaderValue};
use reqwest::header::IF_NONE_MATCH;
use tokio::runtime::{self, Runtime};
use tokio::time;

use super::http::Connector;
use super::refusal;
use super::settings::{Identity, Settings};
use crate::Fault;
use crate::cancel::CancelToken;

/// How long a server may be away: enough for its restart or a failover.
const PATIENCE: Duration = Duration::from_mins(1);
/// How long credentials are sought where none were set up. Most likely there are none.
const PATIENCE_FOR_MACHINE_ROLE: Duration = Duration::from_secs(3);
/// The time that a request has, and the slowest that its bytes may move beyond that.
const REQUEST_TIME: Duration = Duration::from_secs(30);
const SLOWEST_BYTES_PER_SECOND: u64 = 128 << 10;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut runtime = runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(1).thread_name("s3").enable_all();
    runtime.build().expect("a thread can be started")
});

pub struct Client {
    pub store: AmazonS3,
    /// Sends `If-None-Match: *` with every request, which is the library's only way to put it on
    /// the last request of a multipart upload. It is `None` if conditional writes are disabled.
    pub exclusive: Option<AmazonS3>,
    /// Tells the bucket from one of the same name on another server.
    pub address: String,
    identity: Identity,
}

impl Client {
    pub fn new(settings: &Settings, bucket: &str) -> Result<Self, Fault> {
        // An error means only that this process has chosen its provider already.
        crate::tls::install_provider();
        let build = |builder: AmazonS3Builder| {
            (builder.build()).map_err(|error| refusal::of_settings(&error))
        };
        let identity = settings.identity();
        let mut builder = settings.builder(bucket, ClientOptions::new())?;
        if identity == Identity::Machine {
            // The library must see the metadata service's own status to fall back to IMDSv1.
            let credentials = build(builder.clone())?.credentials().clone();
            builder = builder.with_credentials(credentials);
        }
        let store = build(builder.with_http_connector(Connector))?;
        let exclusive = || {
            let headers = HeaderMap::from_iter([(IF_NONE_MATCH, HeaderValue::from_static("*"))]);
            let options = ClientOptions::new().with_default_headers(headers);
            let builder = (settings.builder(bucket, options)?).with_http_connector(Connector);
            build(builder.with_credentials(store.credentials().clone()))
        };
        Ok(Self {
            exclusive: (settings.has_conditional_writes().then(exclusive)).transpose()?,
            address: format!("{}/{bucket}", settings.endpoint()),
            store,
            identity,
        })
    }

    /// `request` may be made any number of times.
    pub fn call<T, F>(&self, cancel: &CancelToken, request: impl Fn() -> F) -> Result<T, Fault>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        self.call_moving(0, cancel, request)
    }

    /// [`Self::call`], with time for so many bytes.
    pub fn call_moving<T, F>(
        &self,
        bytes: u64,
        cancel: &CancelToken,
        request: impl Fn() -> F,
    ) -> Result<T, Fault>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let limit = REQUEST_TIME + Duration::from_secs(bytes / SLOWEST_BYTES_PER_SECOND);
        let (started, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            let (fault, patience) = match self.sign_in(cancel) {
                Err(Fault::Unavailable(_)) if self.identity == Identity::Machine => {
                    (refusal::no_credentials(), PATIENCE_FOR_MACHINE_ROLE)
                }
                Err(fault @ Fault::Unavailable(_)) => (fault, PATIENCE),
                Err(fault) => return Err(fault),
                Ok(()) => match wait(cancel, limit, request())
                    .and_then(|reply| reply.map_err(|error| refusal::of_request(&error)))
                {
                    Err(fault @ Fault::Unavailable(_)) => (fault, PATIENCE),
                    outcome => return outcome,
                },
            };
            if started.elapsed() >= patience {
                return Err(fault);
            }
            if pause == FIRST_PAUSE {
                tracing::warn!("{fault}; trying again for up to {patience:?}");
            }
            cancel.sleep(pause)?;
            pause = MAX_PAUSE.min(pause * 2);
        }
    }

    /// Makes a request once, and gives it little time.
    pub fn call_in_passing<T>(request: impl Future<Output = T>) {
        RUNTIME.block_on(async { drop(time::timeout(MAX_PAUSE, request).await) });
    }

    /// Fetches a role's credentials, which the library then keeps, so that a failure to get them
    /// is not taken for the bucket's answer.
    fn sign_in(&self, cancel: &CancelToken) -> Result<(), Fault> {
        if matches!(self.identity, Identity::Keys | Identity::Anonymous) {
            return Ok(());
        }
        let credentials = wait(
            cancel,
            REQUEST_TIME,
            self.store.credentials().get_credential(),
        )?;
        credentials.map(drop).map_err(|error| match self.identity {
            Identity::Machine => Fault::Unavailable(String::new()),
            _ => refusal::of_identity(&error),
        })
    }
}

fn wait<T>(
    cancel: &CancelToken,
    limit: Duration,
    future: impl Future<Output = T>,
) -> Result<T, Fault> {
    RUNTIME.block_on(async {
        let (mut future, started) = (pin!(future), Instant::now());
        while started.elapsed() < limit {
            cancel.check()?;
            if let Ok(output) = time::timeout(CHECK_INTERVAL, &mut future).await {
                return Ok(output);
            }
        }
        Err(refusal::no_answer(&format!("waited {limit:?}")))
    })
}
