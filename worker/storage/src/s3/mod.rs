//! `s3://`: Amazon S3, and every server that has its API.

mod errors;
mod settings;

use std::env;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AwsCredentialProvider};
use object_store::{ClientOptions, HeaderMap, HeaderValue};
use reqwest::header::IF_NONE_MATCH;

use self::settings::{Identity, Settings};
use crate::bucket::client::{Bucket, Provider, retry, wait};
use crate::bucket::http::Connector;
use crate::cancel::CancelToken;
use crate::error::{Fault, Result};

/// How long the machine's role is sought where no credentials were set up. Most likely it has none.
const MACHINE_ROLE_TIME: Duration = Duration::from_secs(3);

pub fn connect(name: &str, may_use_machine_role: bool) -> Result<Bucket> {
    let settings = Settings::new(
        env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok())),
    );
    let identity = settings.identity();
    if identity == Identity::Machine && !may_use_machine_role {
        return Err(errors::node_role_forbidden());
    }
    crate::tls::install_provider();
    let build = |builder: AmazonS3Builder| builder.build().map_err(|e| errors::of_settings(&e));
    let mut builder = settings.builder(name, ClientOptions::new())?;
    if identity == Identity::Machine {
        // The library must see the metadata service's own status to fall back to IMDSv1.
        let credentials = build(builder.clone())?.credentials().clone();
        builder = builder.with_credentials(credentials);
    }
    let store = build(builder.with_http_connector(Connector))?;
    let credentials = store.credentials().clone();
    // A default header is the library's only way to put this on a multipart upload's last request.
    let exclusive = || {
        let headers = HeaderMap::from_iter([(IF_NONE_MATCH, HeaderValue::from_static("*"))]);
        let options = ClientOptions::new().with_default_headers(headers);
        let builder = (settings.builder(name, options)?).with_http_connector(Connector);
        build(builder.with_credentials(credentials.clone())).map(|store| Box::new(store) as _)
    };
    Ok(Bucket {
        store: Box::new(store),
        exclusive: (settings.has_conditional_writes().then(exclusive)).transpose()?,
        address: format!("s3:{}/{name}", settings.endpoint()),
        provider: Box::new(S3(identity, credentials)),
    })
}

struct S3(Identity, AwsCredentialProvider);

impl Provider for S3 {
    fn sign_in(&self, cancel: &CancelToken) -> Result<()> {
        let Self(identity, credentials) = self;
        let fetch = || wait(0, cancel, credentials.get_credential());
        match identity {
            Identity::Keys | Identity::Anonymous => Ok(()),
            Identity::Workload => fetch()?.map(drop).map_err(|e| errors::of_identity(&e)),
            Identity::Machine => {
                let none = |_| Fault::Unavailable(errors::NO_CREDENTIALS.into());
                match retry(MACHINE_ROLE_TIME, cancel, || fetch()?.map_err(none)) {
                    Err(Fault::Unavailable(message)) => Err(Fault::Denied(message)),
                    outcome => outcome.map(drop),
                }
            }
        }
    }

    fn fault(&self, error: &object_store::Error) -> Fault {
        errors::of_request(error)
    }
}
