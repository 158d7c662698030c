//! An output file that appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, CWD, linkat};
use tempfile::NamedTempFile;

/// Lines gather in a file with no name, so nothing is left behind however the process ends.
pub struct Output {
    spool: BufWriter<File>,
    folder: PathBuf,
    destination: PathBuf,
}

impl Output {
    /// Finds now whatever would stop the result from being saved after hours of work.
    pub fn create(path: &Path, input: &File) -> Result<Self> {
        let names_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        ensure!(!names_folder, "it names a folder; name a file");
        let destination = match fs::metadata(path) {
            Ok(existing) => {
                ensure!(
                    existing.is_file(),
                    "it is a folder, a device or a pipe; name a regular file"
                );
                let input = input.metadata()?;
                let is_input = (existing.dev(), existing.ino()) == (input.dev(), input.ino());
                ensure!(!is_input, "it is the input; name another file");
                // A link keeps pointing at the result.
                fs::canonicalize(path)?
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => path::absolute(path)?,
            Err(error) => return Err(error.into()),
        };
        let folder = destination.parent().context("it has no folder")?.to_owned();
        let spool =
            tempfile::tempfile_in(&folder).context("its folder must exist and be writable")?;
        Ok(Self {
            spool: BufWriter::new(spool),
            folder,
            destination,
        })
    }

    pub fn write_line(&mut self, line: &str) -> io::Result<()> {
        writeln!(self.spool, "{line}")
    }

    pub fn publish(self) -> Result<()> {
        let spool = self.spool.into_inner()?;
        let staged = link(&spool, &self.folder).or_else(|_| copy(&spool, &self.folder))?;
        if let Ok(replaced) = fs::metadata(&self.destination) {
            staged.as_file().set_permissions(replaced.permissions())?;
        }
        staged.as_file().sync_all()?;
        if let Err(refused) = staged.persist(&self.destination) {
            let (_, kept) = refused.file.keep()?;
            bail!("{}; the answers are in {}", refused.error, kept.display());
        }
        Ok(())
    }
}

/// Gives the spool a name, where the file system can.
fn link(spool: &File, folder: &Path) -> io::Result<NamedTempFile> {
    let handle = format!("/proc/self/fd/{}", spool.as_raw_fd());
    tempfile::Builder::new().make_in(folder, |name| {
        linkat(CWD, &handle, CWD, name, AtFlags::SYMLINK_FOLLOW)?;
        spool.try_clone()
    })
}

fn copy(mut spool: &File, folder: &Path) -> io::Result<NamedTempFile> {
    let mut staged = tempfile::Builder::new().make_in(folder, |name| File::create_new(name))?;
    spool.rewind()?;
    io::copy(&mut spool, staged.as_file_mut())?;
    Ok(staged)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_system_without_links_gets_a_whole_copy() {
        let folder = tempfile::tempdir().unwrap();
        let mut spool = tempfile::tempfile_in(&folder).unwrap();
        spool.write_all(b"a line\n").unwrap();
        let staged = copy(&spool, folder.path()).unwrap();
        assert_eq!(fs::read(staged.path()).unwrap(), b"a line\n");
    }
}
