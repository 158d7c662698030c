//! `warmset-worker install`: a copy of the worker that starts in any Linux image.
//!
//! The copy has the loader and the libraries that this process runs on, so it needs nothing of the image
//! around it. A static binary would not do: it could not load NVML.

use std::collections::BTreeSet;
use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result};

/// NVIDIA's libraries link to these, and an image's own may not match our C library.
const STUBS: [&str; 3] = ["libdl.so.2", "libpthread.so.0", "librt.so.1"];
const TLS_ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";

pub fn run(folder: &Path) -> Result<()> {
    let copy = |from: &Path, name: &str| {
        let copied = fs::copy(from, folder.join(name)).map(drop);
        copied.with_context(|| format!("cannot copy {} to {}", from.display(), folder.display()))
    };
    copy(&env::current_exe()?, "warmset-worker")?;
    let maps = fs::read_to_string("/proc/self/maps")?;
    let files = maps
        .lines()
        .filter_map(|line| Some(&line[line.find('/')?..]));
    for file in files.map(Path::new).collect::<BTreeSet<_>>() {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with("ld-") {
            copy(file, "loader")?;
        } else if name.starts_with("lib") && name.contains(".so") {
            copy(file, &name)?;
        }
        if name.starts_with("libc.so") {
            let stubs = STUBS.map(|stub| (file.with_file_name(stub), stub));
            (stubs.iter().filter(|(stub, _)| stub.exists()))
                .try_for_each(|(stub, name)| copy(stub, name))?;
        }
    }
    if Path::new(TLS_ROOTS).exists() {
        copy(TLS_ROOTS.as_ref(), "roots.pem")?;
    }
    Ok(())
}
