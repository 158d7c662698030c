//! Builds a kind node image, with the images of the control plane inside it.

use std::path::Path;

use anyhow::{Context, Result};

use super::debian::Packages;
use super::engine::Engine;
use crate::process::{Run, cmd};
use crate::{conda, paths, progress};

pub const NAME: &str = "localhost/warmset-node";
/// kubeadm chooses etcd's flags by this tag, which `kind-patches.yaml` gives it.
const ETCD_TAG: &str = "3.5.16-0";

/// The archives that nodes load when they boot, and the Dockerfile's stages in each.
const ARCHIVES: [(&str, &[&str]); 2] = [
    ("every-node.tar", &["pause", "kube-proxy"]),
    (
        "control-plane.tar",
        &[
            "etcd",
            "kube-apiserver",
            "kube-controller-manager",
            "kube-scheduler",
        ],
    ),
];

pub fn build(engine: Engine, packages: &Packages, version: &str) -> Result<()> {
    let server = format!("kubernetes-server={version}");
    let node = format!("kubernetes-node={version}");
    let client = format!("kubernetes-client={version}");
    let kubernetes = conda::environment("node", &[&server, &node, &client])?.join("bin");
    let archives = paths::work("control-plane");

    progress::silent_step("Building the node image", || {
        let wanted = cmd!(kubernetes.join("kubeadm"), "config", "images", "list")
            .args(["--kubernetes-version", version])
            .read()?;
        let pause = image_name(&wanted, "pause")?;
        let build_stage = |stage: &str, name: &str| {
            let context =
                |name: &str, folder: &Path| format!("--build-context={name}={}", folder.display());
            engine
                .docker()
                .args(["build", "--network=none", "--target", stage, "--tag", name])
                .arg(context("root", &packages.root()))
                .arg(context("tools", &packages.tools()))
                .arg(context("kind", &packages.kind_source()))
                .arg(context("kubernetes", &kubernetes))
                .arg(context("archives", &archives))
                .arg(format!("--build-arg=VERSION=v{version}"))
                .arg(format!("--build-arg=PAUSE_IMAGE={pause}"))
                .arg(paths::asset("offline/node"))
                .quietly()
        };

        let dockerfile = std::fs::read_to_string(paths::asset("offline/node/Dockerfile"))?;
        paths::cached(&archives, &format!("{wanted}\n{dockerfile}"), || {
            for (archive, stages) in ARCHIVES {
                let mut save = engine.docker();
                save.args(["save", "--output"]).arg(archives.join(archive));
                for stage in stages {
                    let name = image_name(&wanted, stage)?;
                    build_stage(stage, &name)?;
                    save.arg(name);
                }
                save.quietly()?;
            }
            Ok(())
        })?;
        build_stage("node", NAME)
    })
}

/// The full name under which kubeadm will look for `component`, given the list that it prints.
fn image_name(wanted: &str, component: &str) -> Result<String> {
    let (repository, tag) = wanted
        .lines()
        .filter_map(|name| name.rsplit_once(':'))
        .find(|(repository, _)| repository.rsplit('/').next() == Some(component))
        .with_context(|| format!("kubeadm lists no image for {component}"))?;
    let tag = if component == "etcd" { ETCD_TAG } else { tag };
    Ok(format!("{repository}:{tag}"))
}
