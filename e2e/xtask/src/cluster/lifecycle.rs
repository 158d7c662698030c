//! Creates and removes the cluster.

use std::fs;

use anyhow::Result;

use super::handle::Cluster;
use super::provider::{self, Provider};
use super::state::{KUBERNETES_VERSION, state};
use super::{forward, hub};
use crate::offline::engine::Engine;
use crate::offline::{Packages, node_image};
use crate::process::Run;
use crate::{paths, progress};

impl Cluster {
    pub(super) fn create(provider: Provider) -> Result<Self> {
        provider.record()?;
        let volumes = serde_json::to_string(&provider.volumes_folder()?)?;
        let config = fs::read_to_string(paths::asset("kind.yaml"))?;
        let mut config = config.replace("$VOLUMES", &volumes);
        let (engine, image) = match provider {
            Provider::Host => (None, provider::published_node_image()),
            Provider::Private => {
                let packages = Packages::fetch()?;
                let engine = progress::silent_step("Starting a private Docker engine", || {
                    Engine::start(&packages)
                })?;
                node_image::build(engine, &packages, KUBERNETES_VERSION)?;
                config += &fs::read_to_string(paths::asset("offline/kind-patches.yaml"))?;
                (Some(engine), node_image::NAME.to_owned())
            }
        };
        let cluster = Self::new(provider, engine)?;
        progress::silent_step("Starting two nodes", || cluster.start_nodes(config, &image))?;
        Ok(cluster)
    }

    fn start_nodes(&self, mut config: String, image: &str) -> Result<()> {
        let mut kind = self.kind(&["create", "cluster"]);
        if self.engine.is_some() {
            // This line continues the `networking` that ends the patches.
            config = format!("{config}  apiServerPort: {}\n", forward::start()?);
            // kind hands these to the nodes, which have no route to a proxy.
            for name in ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"] {
                kind.env_remove(name);
            }
        }
        fs::write(state("kind.yaml"), config)?;
        kind.args(["--image", image, "--config"])
            .arg(state("kind.yaml"))
            .quietly()?;
        self.command("kubectl")
            .args([
                "wait",
                "nodes",
                "--all",
                "--for=condition=Ready",
                "--timeout=5m",
            ])
            .quietly()
    }
}

/// Removes all that is left of the cluster, however far its start had got.
pub(super) fn destroy() -> Result<()> {
    let Some(provider) = Provider::recorded() else {
        return paths::remove(&state(""));
    };
    progress::silent_step("Removing the cluster", || {
        hub::DAEMON.stop()?;
        forward::DAEMON.stop()?;
        match provider {
            Provider::Private => Engine::destroy()?,
            Provider::Host => {
                let cluster = Cluster::new(provider, None)?;
                // What pods wrote is not this user's to remove.
                let node = format!("{}-control-plane", provider.cluster_name());
                let clear = [
                    "exec",
                    &node,
                    "find",
                    "/volumes",
                    "-mindepth",
                    "1",
                    "-delete",
                ];
                cluster.command("docker").args(clear).quietly().ok();
                cluster.kind(&["delete", "cluster"]).quietly()?;
            }
        }
        paths::remove(&state(""))
    })
}
