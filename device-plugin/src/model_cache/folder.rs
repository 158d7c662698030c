//! A folder that a tenant can write, read without following any link.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags};

/// A FIFO would otherwise keep `open` waiting.
const READ_SAFELY: OFlags = (OFlags::RDONLY.union(OFlags::NOFOLLOW))
    .union(OFlags::NONBLOCK)
    .union(OFlags::CLOEXEC);

const STAT_BLOCK_BYTES: u64 = 512;

/// Everything is reached from an open folder by one name, so no rename can redirect a path.
pub struct Folder(File);

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        let folder = rustix::fs::openat(CWD, path, READ_SAFELY | OFlags::DIRECTORY, Mode::empty())?;
        Ok(Self(folder.into()))
    }

    /// `None` for anything but a folder.
    pub fn child(&self, name: impl rustix::path::Arg) -> Option<Self> {
        let flags = READ_SAFELY | OFlags::DIRECTORY;
        let folder = rustix::fs::openat(&self.0, name, flags, Mode::empty()).ok()?;
        Some(Self(folder.into()))
    }

    pub fn handle(&self) -> &File {
        &self.0
    }

    pub fn names(&self) -> impl Iterator<Item = CString> + use<> {
        let entries = Dir::read_from(&self.0).into_iter().flatten();
        (entries.map_while(Result::ok))
            .map(|entry| entry.file_name().to_owned())
            .filter(|name| !matches!(name.to_bytes(), b"." | b".."))
    }

    /// The folders in this one whose names are text.
    pub fn children(&self) -> impl Iterator<Item = (String, Self)> {
        (self.names()).filter_map(|name| Some((name.to_str().ok()?.to_owned(), self.child(name)?)))
    }

    /// The start of a file's text.
    pub fn read(&self, name: impl rustix::path::Arg, max_bytes: u64) -> Option<String> {
        let file = File::from(rustix::fs::openat(&self.0, name, READ_SAFELY, Mode::empty()).ok()?);
        io::read_to_string(file.take(max_bytes)).ok()
    }

    /// The size of all that is in it, down to `depth` folders below.
    pub fn bytes(&self, depth: u32) -> u64 {
        let sizes = self.names().filter_map(|name| {
            let found = rustix::fs::statat(&self.0, &name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
            if FileType::from_raw_mode(found.st_mode) == FileType::Directory {
                return Some(self.child(name)?.bytes(depth.checked_sub(1)?));
            }
            // A download in progress has holes, which take no space. A tiny file may have no block.
            let blocks = u64::try_from(found.st_blocks).ok()?.max(1);
            let size_bytes = u64::try_from(found.st_size).ok()?;
            Some(size_bytes.min(blocks.saturating_mul(STAT_BLOCK_BYTES)))
        });
        sizes.fold(0, u64::saturating_add)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_hole_in_a_file_is_not_counted() {
        let folder = tempfile::tempdir().unwrap();
        let file = File::create(folder.path().join("partial")).unwrap();
        file.write_all_at(b"end", 1 << 30).unwrap();
        let bytes = Folder::open(folder.path()).unwrap().bytes(0);
        assert!((3..1 << 24).contains(&bytes), "{bytes}");
    }
}
