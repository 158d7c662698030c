//! Copies the mocks into a folder, for test images, with a file that lists every GPU that a test uses.

use std::path::PathBuf;
use std::{env, fs, io};

use warmset_mocks::{LIBRARIES, library_dir, nvml};

fn main() -> io::Result<()> {
    let folder = env::args_os().nth(1).map(PathBuf::from);
    let folder = folder.ok_or_else(|| io::Error::other("usage: warmset-mocks FOLDER"))?;
    fs::create_dir_all(&folder)?;
    for library in LIBRARIES {
        fs::copy(library_dir().join(library), folder.join(library))?;
    }
    let gpus: Vec<_> = (1..=16).map(nvml::Gpu::new).collect();
    nvml::write_config(&folder.join("gpus.conf"), &gpus)
}
