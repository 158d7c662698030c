//! Builds Warmset's images from binaries built here, and loads them into the nodes.
//!
//! It is the product's own Dockerfile, with two stages replaced by folders: the binaries are those
//! that cargo has built, and the system is the host's libraries that they were linked against.

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{Cluster, state};
use crate::process::{Run, cmd};
use crate::{paths, progress};

pub const REGISTRY: &str = "localhost/warmset";
/// Has the same images under the same tag, with the doubles of NVIDIA's libraries added.
pub const DOUBLES_REGISTRY: &str = "localhost/warmset-doubles";

const PROGRAMS: [&str; 3] = ["operator", "device-plugin", "worker"];
/// Where Linux distributions keep their TLS roots. The images keep theirs at the first.
const TLS_ROOTS: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];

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

/// Fills the build contexts, and returns a fingerprint of what goes into the images.
fn gather(binaries: &Path) -> Result<String> {
    for name in ["binaries", "system", "doubles"] {
        paths::empty(&context(name))?;
    }
    let mut inputs = vec![dockerfile(), doubles_dockerfile()];
    for program in PROGRAMS {
        let name = format!("warmset-{program}");
        let stripped = context("binaries").join(&name);
        cmd!("strip", "-o", stripped, binaries.join(&name)).quietly()?;
        inputs.push(stripped);
    }
    cmd!(paths::binary("warmset-doubles"), context("doubles")).quietly()?;
    for double in fs::read_dir(context("doubles"))? {
        inputs.push(double?.path());
    }
    inputs.sort();

    let in_system = |path: &str| context("system").join(path.trim_start_matches('/'));
    let linked = inputs.iter().filter(|input| input.starts_with(context("")));
    for library in libraries(&cmd!("ldd").args(linked).read()?) {
        paths::copy(library.as_ref(), &in_system(library))?;
    }
    let roots = TLS_ROOTS.iter().map(Path::new).find(|path| path.exists());
    let roots = roots.context("this machine has no TLS roots: install `ca-certificates`")?;
    paths::copy(roots, &in_system(TLS_ROOTS[0]))?;

    let mut hasher = DefaultHasher::new();
    for input in inputs {
        hasher.write(&fs::read(input)?);
    }
    Ok(format!("dev-{:016x}", hasher.finish()))
}

/// The files that `ldd` lists.
fn libraries(listing: &str) -> impl Iterator<Item = &str> {
    listing.lines().filter_map(|line| {
        let (library, _address) = line.rsplit_once(" (0x")?;
        library
            .split_whitespace()
            .find(|word| word.starts_with('/'))
    })
}

/// Builds every image, and returns their names.
fn build(cluster: &Cluster, tag: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for program in PROGRAMS {
        let [product, with_doubles] = [REGISTRY, DOUBLES_REGISTRY]
            .map(|registry| format!("{registry}/warmset-{program}:{tag}"));
        let docker_build = |name: &str, dockerfile: PathBuf| {
            let mut docker = cluster.command("docker");
            docker
                .args(["build", "--load", "--tag", name, "--file"])
                .arg(dockerfile);
            docker
        };
        let stage = |name| format!("--build-context={name}={}", context(name).display());
        docker_build(&product, dockerfile())
            .args(["--target", program, &stage("binaries"), &stage("system")])
            // Nothing then uses this stage, but an older BuildKit would still look up its image.
            .arg(format!(
                "--build-context=build={}",
                context("binaries").display()
            ))
            .arg(context("binaries"))
            .quietly()?;
        docker_build(&with_doubles, doubles_dockerfile())
            .arg(format!("--build-arg=PRODUCT={product}"))
            .args((program == "device-plugin").then_some("--build-arg=GPU_MEMORY_BYTES=4194304"))
            .arg(context("doubles"))
            .quietly()?;
        names.extend([product, with_doubles]);
    }
    Ok(names)
}

fn dockerfile() -> PathBuf {
    paths::root().join("Dockerfile")
}

fn doubles_dockerfile() -> PathBuf {
    paths::asset("doubles.Dockerfile")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loader_counts_as_a_library_but_the_vdso_and_the_headings_do_not() {
        let listing = "/bin/a:\n\
            \tlinux-vdso.so.1 (0x00007f01)\n\
            \tlibc.so.6 => /lib/libc.so.6 (0x00007f02)\n\
            \t/lib64/ld-linux-x86-64.so.2 (0x00007f03)";
        let found: Vec<_> = libraries(listing).collect();
        assert_eq!(found, ["/lib/libc.so.6", "/lib64/ld-linux-x86-64.so.2"]);
    }
}
