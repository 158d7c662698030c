//! Runs programs against a cluster.

use std::env;
use std::ffi::{OsStr, OsString};
use std::process::Command;

use anyhow::Result;

use super::provider::Provider;
use super::state::{local_models, state, tools, values_file};
use crate::offline::engine::Engine;
use crate::paths;
use crate::process::{self, Run};

/// A running cluster.
pub struct Cluster {
    pub(super) provider: Provider,
    /// `None` with the host's engine.
    pub(super) engine: Option<Engine>,
    path: OsString,
}

impl Cluster {
    pub(super) fn new(provider: Provider, engine: Option<Engine>) -> Result<Self> {
        // The second folder has `kubectl-warmset`.
        let mut folders = vec![tools()?, paths::binary("")];
        folders.extend(engine.map(|_| Engine::programs()));
        folders.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
        let path = env::join_paths(folders)?;
        Ok(Self {
            provider,
            engine,
            path,
        })
    }

    /// The cluster that an earlier run started, unless its engine has gone.
    pub(super) fn find() -> Result<Option<Self>> {
        match (Provider::recorded(), Engine::find()) {
            (Some(Provider::Host), _) => Self::new(Provider::Host, None).map(Some),
            (Some(Provider::Private), Some(engine)) => {
                Self::new(Provider::Private, Some(engine)).map(Some)
            }
            _ => Ok(None),
        }
    }

    pub(super) fn is_ready(&self) -> bool {
        let mut probe = self.command("kubectl");
        probe.args(["get", "--raw=/readyz", "--request-timeout=1m"]);
        probe.quietly().is_ok()
    }

    /// A command that sees this cluster and its engine, and not the user's own.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        process::forget_own_package(&mut command)
            .env("PATH", &self.path)
            .env("KUBECONFIG", state("kubeconfig"))
            .env("KUBECACHEDIR", state("kubectl-cache"))
            .env("KIND_EXPERIMENTAL_PROVIDER", "docker")
            .env("KIND_CLUSTER_NAME", self.provider.cluster_name())
            .env("WARMSET_TEST_HUB_MODELS", local_models())
            .env("WARMSET_TEST_VALUES", values_file())
            .envs((self.engine).map(|engine| ("WARMSET_TEST_NODE_NETWORK", engine.network())))
            .envs(self.engine.into_iter().flat_map(Engine::client_environment));
        command
    }

    pub(super) fn kind(&self, arguments: &[&str]) -> Command {
        let mut kind = self.command("kind");
        kind.args(arguments);
        kind
    }
}
