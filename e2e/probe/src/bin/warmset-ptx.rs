//! Compiles the engine's kernels with NVRTC. `cargo xtask kernels` runs it with a pinned NVRTC.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use cudarc::nvrtc::{CompileError, CompileOptions, compile_ptx_with_opts};

/// Each source file, and the oldest GPU that it is for. Naming a real GPU makes NVRTC assemble the
/// PTX too, which is the only check of inline assembly.
const MODULES: [(&str, &str); 2] = [("plain", "sm_60"), ("tensor", "sm_80")];

#[derive(Parser)]
struct Options {
    /// The folder of kernel sources
    kernels: PathBuf,
    /// Fails if the stored PTX is out of date, and writes nothing
    #[arg(long)]
    check: bool,
}

fn main() -> Result<()> {
    let Options { kernels, check } = Options::parse();
    for (module, architecture) in MODULES {
        let options = CompileOptions {
            arch: Some(architecture),
            include_paths: [kernels.clone(), kernels.join("hardware")]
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
