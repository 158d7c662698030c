//! Builds Warmset's images from binaries built here, and loads them into the nodes.
//!
//! It is the product's own Dockerfile, with two stages replaced by folders: the binaries are those
//! that cargo has built, and `image-root.sh` makes their root of this machine's libraries.

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::handle::Cluster;
use super::lock::ClusterLock;
use super::state::state;
use crate::process::{Run, cmd};
use crate::{paths, progress, release};

pub const REGISTRY: &str = "localhost/warmset";
/// Has the same images under the same tag, with the mocks of NVIDIA's libraries added.
pub const MOCKS_REGISTRY: &str = "localhost/warmset-mocks";

pub const PROGRAMS: [&str; 3] = ["operator", "device-plugin", "worker"];
/// For each of those images, uncompressed.
const MAX_BYTES: u64 = 60_000_000;

fn context(name: &str) -> PathBuf {
    paths::work("images").join(name)
}

/// Returns the images' tag, which changes when their contents do.
pub fn load(cluster: &Cluster, binaries: &Path) -> Result<String> {
    progress::silent_step("Loading the images", || {
        let tag = gather(binaries)?;
        paths::cached(&state("images"), &tag, || {
            let names = build(cluster, &tag)?;
            let loaded = cluster
                .kind(&["load", "docker-image"])
                .args(&names)
                .quietly();
            cluster
                .command("docker")
                .arg("rmi")
                .args(&names)
                .quietly()?;
            loaded
        })?;
        Ok(tag)
    })
}

/// Builds the images from release binaries, prints their sizes, and fails if one is too large.
pub fn check_sizes() -> Result<()> {
    let mut lock = ClusterLock::take()?;
    let names = PROGRAMS.map(|program| format!("warmset-{program}"));
    release::build(names.each_ref().map(String::as_str))?;
    let cluster = lock.start()?;
    gather_product(&release::folder())?;
    let mut largest_bytes = 0;
    for (program, name) in PROGRAMS.into_iter().zip(names) {
        // What an engine reports as an image's size may be its compressed one.
        let archive = context("flattened.tar");
        build_product(&cluster, program)
            .arg(format!("--output=type=tar,dest={}", archive.display()))
            .quietly()?;
        let bytes = fs::metadata(&archive)?.len();
        fs::remove_file(archive)?;
        println!("{name:<24}{:>3} MB", bytes.div_ceil(1_000_000));
        largest_bytes = largest_bytes.max(bytes);
    }
    let limit = MAX_BYTES / 1_000_000;
    ensure!(largest_bytes < MAX_BYTES, "an image is over {limit} MB");
    Ok(())
}

/// Fills the build contexts, and returns a fingerprint of what goes into the images.
fn gather(binaries: &Path) -> Result<String> {
    let mut inputs = gather_product(binaries)?;
    paths::empty(&context("mocks"))?;
    let folder = context("mocks").join("opt/mocks");
    cmd!(paths::binary("warmset-mocks"), folder).quietly()?;
    let server = "warmset-test-server";
    cmd!("strip", "-o", folder.join(server), paths::binary(server)).quietly()?;
    let mocks = fs::read_dir(folder)?.map(|mock| Ok(mock?.path()));
    let mut mocks = mocks.collect::<Result<Vec<_>>>()?;
    mocks.sort();
    inputs.extend(mocks);
    let programs = inputs.iter().filter(|path| !path.ends_with("gpus.conf"));
    make_root(&context("mocks"), &programs.cloned().collect::<Vec<_>>())?;

    inputs.extend([dockerfile(), mocks_dockerfile(), root_script()]);
    fingerprint(&inputs)
}

pub(super) fn fingerprint(inputs: &[PathBuf]) -> Result<String> {
    let mut hasher = DefaultHasher::new();
    for input in inputs {
        hasher.write(&fs::read(input)?);
    }
    Ok(format!("dev-{:016x}", hasher.finish()))
}

/// Returns the stripped binaries.
fn gather_product(binaries: &Path) -> Result<Vec<PathBuf>> {
    paths::empty(&context("binaries"))?;
    paths::empty(&context("root"))?;
    let mut programs = Vec::new();
    for program in PROGRAMS {
        let name = format!("warmset-{program}");
        let stripped = context("binaries").join(&name);
        cmd!("strip", "-o", stripped, binaries.join(&name)).quietly()?;
        programs.push(stripped);
    }
    make_root(&context("root"), &programs)?;
    Ok(programs)
}

pub(super) fn make_root(folder: &Path, programs: &[PathBuf]) -> Result<()> {
    (cmd!("bash", root_script(), folder).args(programs)).quietly()
}

/// Builds every image, and returns their names.
fn build(cluster: &Cluster, tag: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for program in PROGRAMS {
        let [product, with_mocks] = [REGISTRY, MOCKS_REGISTRY]
            .map(|registry| format!("{registry}/warmset-{program}:{tag}"));
        build_product(cluster, program)
            .args(["--load", "--tag", &product])
            .quietly()?;
        docker_build(cluster, &mocks_dockerfile(), "mocks")
            .args(["--load", "--tag", &with_mocks])
            .arg(format!("--build-arg=PRODUCT={product}"))
            .args((program == "device-plugin").then_some("--build-arg=GPU_MEMORY_BYTES=4194304"))
            .quietly()?;
        names.extend([product, with_mocks]);
    }
    Ok(names)
}

fn build_product(cluster: &Cluster, program: &str) -> Command {
    let stage = |name| format!("--build-context={name}={}", context(name).display());
    let mut docker = docker_build(cluster, &dockerfile(), "binaries");
    docker
        .args(["--target", program, &stage("binaries"), &stage("root")])
        // Nothing then uses these, but an older BuildKit would still look them up.
        .args(["RUST_IMAGE", "CUDA_IMAGE"].map(|name| format!("--build-arg={name}=scratch")));
    docker
}

fn docker_build(cluster: &Cluster, dockerfile: &Path, context_name: &str) -> Command {
    let mut docker = cluster.command("docker");
    docker.args(["build", "--file"]).arg(dockerfile);
    docker.arg(context(context_name));
    docker
}

fn root_script() -> PathBuf {
    paths::root().join("image-root.sh")
}

fn dockerfile() -> PathBuf {
    paths::root().join("Dockerfile")
}

fn mocks_dockerfile() -> PathBuf {
    paths::asset("mocks.Dockerfile")
}
