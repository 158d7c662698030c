//! Compiles the CUDA kernels with NVRTC. `cargo xtask kernels` runs it with a pinned NVRTC.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use cudarc::nvrtc::{CompileError, CompileOptions, compile_ptx_with_opts};

const ENGINE: &str = "worker/engine/kernels";

/// Each source's folder and name, and the oldest GPU that it is for. Naming a real GPU makes NVRTC
/// assemble the PTX too, which is the only check of inline assembly.
const MODULES: [(&str, &str, &str); 3] = [
    (ENGINE, "plain", "sm_60"),
    (ENGINE, "tensor", "sm_80"),
    ("device-plugin/kernels", "probe", "sm_60"),
];

#[derive(Parser)]
struct Options {
    /// The repository's root folder
    root: PathBuf,
    /// Fails if the stored PTX is out of date, and writes nothing
    #[arg(long)]
    check: bool,
}

fn main() -> Result<()> {
    let Options { root, check } = Options::parse();
    for (folder, module, architecture) in MODULES {
        let kernels = root.join(folder);
        let options = CompileOptions {
            arch: Some(architecture),
            include_paths: [kernels.clone(), root.join(ENGINE).join("hardware")]
                .map(|folder| folder.display().to_string())
                .into(),
            options: vec!["--std=c++17".into()],
            ..CompileOptions::default()
        };
        let source = fs::read_to_string(kernels.join(format!("{module}.cu")))?;
        let ptx = compile_ptx_with_opts(source, options).map_err(|error| match error {
            CompileError::CompileError { log, .. } => anyhow!("{}", log.to_string_lossy()),
            other => anyhow!("{other}"),
        })?;
        let stored = kernels.join(format!("ptx/{module}.ptx"));
        if !fs::read_to_string(&stored).is_ok_and(|text| text == ptx.to_src()) {
            ensure!(
                !check,
                "{} is out of date; run `cargo xtask kernels`",
                stored.display()
            );
            fs::write(stored, ptx.to_src())?;
        }
    }
    Ok(())
}
