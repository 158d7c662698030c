//! Images of external runtimes, made from conda-forge's packages since the cluster can pull none.
//!
//! They hold no users and no TLS roots, and most have no shell, so they also show how little a runtime needs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::handle::Cluster;
use super::state::state;
use crate::process::{Run, cmd};
use crate::{conda, paths, progress};

pub const LLAMA_IMAGE: &str = "localhost/llama-server:conda";
const VLLM_IMAGE: &str = "localhost/vllm:conda";
const DIFFUSERS_IMAGE: &str = "localhost/diffusers-server:conda";

const LLAMA_PACKAGES: [&str; 4] = [
    "llama.cpp=9222=cpu*",
    "python=3.13",
    "gguf=0.17",
    "huggingface_hub",
];
/// From 32 tokens at a time it would load the rest of MKL, which is twice the image's size. And its
/// threads would spin while they wait for each other on a busy machine.
const LLAMA_ENVIRONMENT: &str = "LLAMA_ARG_UBATCH=16 LLAMA_ARG_THREADS=1";

/// The versions in `examples/diffusers/Dockerfile`.
const DIFFUSERS_PACKAGES: [&str; 7] = [
    "python=3.12",
    "pytorch-cpu=2.13",
    "diffusers=0.35",
    "transformers=5.17",
    "accelerate=1.13",
    "av=19",
    "ftfy",
];
const VLLM_PACKAGES: [&str; 5] = [
    "python=3.12",
    "pytorch-cpu=2.13",
    "torchvision",
    "libnuma",
    "uv",
];
/// The parts of glibc that conda-forge's packages take from the system, beside libc and the loader.
const GLIBC: [&str; 7] = [
    "libdl.so.2",
    "libm.so.6",
    "libmvec.so.1",
    "libpthread.so.0",
    "libresolv.so.2",
    "librt.so.1",
    "libutil.so.1",
];

pub struct Llama {
    /// The image's own program, which runs on this machine too.
    pub server: PathBuf,
    /// The real SmolLM2-135M-Instruct.
    pub gguf: PathBuf,
}

impl Cluster {
    /// Gives the nodes llama-server, at the path that it has in llama.cpp's own images.
    pub fn load_llama_server(&self) -> Result<Llama> {
        let prefix = conda::environment("llama", &LLAMA_PACKAGES)?;
        let (folder, script) = (paths::work("llama"), paths::asset("smollm2_gguf.py"));
        let (root, gguf) = (folder.join("root"), folder.join("smollm2-135m-Q8_0.gguf"));
        let server = root.join("app/llama-server");
        let recipe = LLAMA_PACKAGES.join(" ") + LLAMA_ENVIRONMENT + &fs::read_to_string(&script)?;
        paths::cached(&folder, &recipe, || {
            progress::silent_step("Making a GGUF file of SmolLM2", || {
                cmd!(prefix.join("bin/python"), script, gguf).quietly()
            })?;
            let program = prefix.join("bin/llama-server");
            copy(&program, &server)?;
            for library in libraries(&program)? {
                let own = match library.file_name() {
                    Some(name) if library.starts_with(&prefix) => root.join("lib").join(name),
                    _ => root.join(library.strip_prefix("/")?),
                };
                copy(&library, &own)?;
                if library.starts_with(&prefix) {
                    cmd!("strip", own).quietly()?;
                }
            }
            Ok(())
        })?;
        paths::cached(&state("llama-image"), &recipe, || {
            self.import(LLAMA_IMAGE, LLAMA_ENVIRONMENT, &[], |tar| {
                tar.arg("--directory").arg(&root).arg(".")
            })
        })?;
        Ok(Llama { server, gguf })
    }

    /// Gives the nodes the server of `examples/diffusers`, laid out as its Dockerfile has it.
    /// Returns its Python.
    pub fn load_diffusers_server(&self) -> Result<PathBuf> {
        let prefix = conda::environment("diffusers", &DIFFUSERS_PACKAGES)?;
        let root = python_root("diffusers-root", &prefix)?;
        let mut recipe = DIFFUSERS_PACKAGES.join(" ");
        for entry in fs::read_dir(paths::root().join("examples/diffusers"))? {
            let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
            if path.extension().is_some_and(|extension| extension == "py") {
                recipe += &fs::read_to_string(&path)?;
                copy(&path, &root.join("usr/local/src").join(name))?;
            }
        }
        paths::cached(&state("diffusers-image"), &recipe, || {
            self.import_python(DIFFUSERS_IMAGE, &[], &root, &prefix)
        })?;
        Ok(prefix.join("bin/python"))
    }

    /// Gives the control plane's node a CPU build of this version of vLLM, which takes 6 GB there.
    /// Returns its Python.
    pub fn load_vllm(&self, version: &str) -> Result<PathBuf> {
        let script = paths::asset("install_vllm.py");
        let prefix = conda::environment(&format!("vllm-{version}"), &VLLM_PACKAGES)?;
        let python = prefix.join("bin/python");
        paths::cached(&prefix.join("share/vllm"), version, || {
            progress::silent_step("Installing vLLM", || {
                cmd!(python, script, version).quietly()
            })
        })?;
        paths::cached(&state("vllm-image"), version, || {
            let root = python_root("vllm-root", &prefix)?;
            // vLLM runs lscpu through a shell.
            for program in ["/bin/sh", "/bin/lscpu"].map(Path::new) {
                for file in libraries(program)?.into_iter().chain([program.into()]) {
                    copy(&file, &root.join(file.strip_prefix("/")?))?;
                }
            }
            // The installed script names this machine's path to its Python.
            let program = root.join("bin/vllm");
            copy(&prefix.join("bin/vllm"), &program)?;
            let installed = fs::read_to_string(&program)?;
            fs::write(program, format!("#!/prefix/bin/python\n{installed}"))?;
            let node = format!("--nodes={}-control-plane", self.provider.cluster_name());
            self.import_python(VLLM_IMAGE, &[&node], &root, &prefix)
        })?;
        Ok(python)
    }

    /// Loads an image of the folder `root`, with a conda environment in `/prefix`.
    fn import_python(
        &self,
        image: &str,
        kind_options: &[&str],
        root: &Path,
        prefix: &Path,
    ) -> Result<()> {
        // The image has no C++ compiler for torch to call.
        let environment = "PATH=/bin:/prefix/bin TORCHDYNAMO_DISABLE=1";
        self.import(image, environment, kind_options, |tar| {
            (tar.args(["--exclude=*.a", "--exclude=include"]))
                .arg("--directory")
                .arg(root)
                .arg(".")
                .arg("--directory")
                .arg(prefix.join(".."))
                .args(["prefix/bin", "prefix/lib"])
        })
    }

    /// Loads an image of one layer, whose files `pack` names to tar.
    fn import(
        &self,
        image: &str,
        environment: &str,
        kind_options: &[&str],
        pack: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<()> {
        progress::silent_step(&format!("Loading {image}"), || {
            let layer = state("layer.tar");
            pack(cmd!("tar", "--create", "--mode=a+rX", "--file", layer)).quietly()?;
            (self.command("docker"))
                .args(["import", &format!("--change=ENV {environment}")])
                .arg(&layer)
                .arg(image)
                .quietly()?;
            fs::remove_file(layer)?;
            let loaded = self
                .kind(&["load", "docker-image", image])
                .args(kind_options)
                .quietly();
            loaded.and(self.command("docker").args(["rmi", image]).quietly())
        })
    }
}

/// Makes the folder `name` anew, with the system libraries that a conda environment needs.
fn python_root(name: &str, prefix: &Path) -> Result<PathBuf> {
    let root = paths::work(name);
    paths::empty(&root)?;
    let mut system = libraries(&prefix.join("bin/python"))?;
    system.retain(|library| !library.starts_with(prefix));
    let libc = system.iter().find(|path| path.ends_with("libc.so.6"));
    let libc = libc.context("this machine has no glibc")?.clone();
    system.extend(GLIBC.map(|name| libc.with_file_name(name)));
    for library in system {
        copy(&library, &root.join(library.strip_prefix("/")?))?;
    }
    Ok(root)
}

/// All that the loader maps for a program, itself included.
fn libraries(program: &Path) -> Result<Vec<PathBuf>> {
    let listing = cmd!("ldd", program).read()?;
    let paths = listing.lines().filter_map(|line| {
        let (library, _address) = line.rsplit_once(" (0x")?;
        let path = library.rsplit(" => ").next()?.trim();
        path.starts_with('/').then(|| path.into())
    });
    Ok(paths.collect())
}

/// Creates the folders on the way to `to`.
fn copy(from: &Path, to: &Path) -> Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    let copied = fs::copy(from, to).map(drop);
    copied.with_context(|| format!("cannot copy {}", from.display()))
}
