//! Files on a file system: a mounted claim, or any local path.
//!
//! This needs only `rename` of a volume. Network and FUSE file systems often lack hard links, or
//! cannot sync a folder.

use std::fs::{self, DirEntry, File, Metadata};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{self, Component, Path, PathBuf};

use bytes::Bytes;
use rustix::io::Errno;
use tempfile::{PathPersistError, TempPath};
use warmset_core::IfExists;

use super::{Entry, Fault, Stat};
use crate::cancel::CancelToken;

/// A long file is synced as it grows, so that the last sync is never long enough to look hung.
const SYNC_INTERVAL_BYTES: usize = 64 << 20;

#[derive(Clone)]
pub struct Place {
    path: PathBuf,
    /// The real path of the claim that `path` must not leave.
    claim: Option<PathBuf>,
}

impl Place {
    pub fn anywhere(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            claim: None,
        }
    }

    pub fn in_claim(mount: &Path, path: &str) -> Result<Self, Fault> {
        let claim = fs::canonicalize(mount).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Fault::Invalid(format!(
                "the claim is not mounted at {}; outside a job, give a path or an s3:// URI",
                mount.display()
            )),
            _ => error.into(),
        })?;
        Ok(Self {
            path: claim.join(path),
            claim: Some(claim),
        })
    }

    pub fn join(&self, name: &str) -> Self {
        Self {
            path: self.path.join(name),
            claim: self.claim.clone(),
        }
    }

    pub fn parent(&self) -> Self {
        Self {
            path: self.path.parent().unwrap_or(&self.path).to_owned(),
            claim: self.claim.clone(),
        }
    }

    /// The path with every link followed, as far as it exists.
    pub fn resolve(&self) -> Result<PathBuf, Fault> {
        let path = path::absolute(&self.path)?;
        let (mut existing, mut missing) = (path.components(), Vec::new());
        let mut real = loop {
            match fs::canonicalize(existing.as_path()) {
                Ok(real) => break real,
                Err(error) if error.kind() == ErrorKind::NotFound => match existing.next_back() {
                    Some(Component::Normal(name)) => missing.push(name),
                    _ => return Err(Fault::NotFound),
                },
                Err(error) if Errno::from_io_error(&error) == Some(Errno::LOOP) => {
                    return Err(Fault::Invalid(format!("{error}; fix the links")));
                }
                Err(error) => return Err(error.into()),
            }
        };
        // NFS remembers that a name was missing, even once another node has made it. Opening its
        // folder makes it ask the server.
        if let Some(name) = missing.last()
            && fs::read_dir(&real).is_ok()
            && real.join(name).exists()
        {
            if fs::canonicalize(real.join(name)).is_ok() {
                return self.resolve();
            } else if self.claim.is_some() && real.join(name).is_symlink() {
                // It opens but has no path, as a link into /proc may.
                return Err(out_of_claim());
            }
        }
        real.extend(missing.into_iter().rev());
        match &self.claim {
            Some(claim) if !real.starts_with(claim) => Err(out_of_claim()),
            _ => Ok(real),
        }
    }

    /// The numbers of its device and its inode.
    pub fn inode(&self) -> Option<(u64, u64)> {
        inode(&self.resolve().ok()?)
    }

    /// Links to `file` are looked for down to `depth` levels of subfolders.
    pub fn holds(&self, file: &Self, depth: usize) -> bool {
        let (Ok(folder), Ok(file)) = (self.resolve(), file.resolve()) else {
            return false;
        };
        let is_linked = |wanted| has_link_to(&folder, wanted, depth);
        file.starts_with(&folder) || inode(&file).is_some_and(is_linked)
    }

    pub fn stat(&self) -> Result<Stat, Fault> {
        stat(&fs::metadata(self.resolve()?)?)
    }

    /// A folder that does not exist has none.
    fn children(&self) -> Result<impl Iterator<Item = io::Result<DirEntry>>, Fault> {
        let children = match fs::read_dir(self.resolve()?) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            children => Some(children?),
        };
        Ok(children.into_iter().flatten())
    }

    pub fn list(&self) -> Result<Vec<Entry>, Fault> {
        let mut entries = Vec::new();
        for child in self.children()? {
            let Ok(name) = child?.file_name().into_string() else {
                continue;
            };
            match self.join(&name).stat() {
                Ok(stat) => entries.push(Entry { name, stat }),
                // Gone since, or no file of this claim.
                Err(Fault::NotFound | Fault::Invalid(_)) => {}
                Err(fault) => return Err(fault),
            }
        }
        Ok(entries)
    }

    pub fn list_deeply(&self, depth: usize) -> Result<Vec<Entry>, Fault> {
        let mut entries = self.list()?;
        for child in self.children()?.filter(|_| depth > 0) {
            let child = child?;
            let Some(folder) =
                (child.file_name().into_string().ok()).filter(|_| child.path().is_dir())
            else {
                continue;
            };
            let nested = self.join(&folder).list_deeply(depth - 1)?.into_iter();
            entries.extend(nested.map(|Entry { name, stat }| Entry {
                name: format!("{folder}/{name}"),
                stat,
            }));
        }
        Ok(entries)
    }

    pub fn read(&self, expected: &Stat, bytes: Range<u64>) -> Result<Bytes, Fault> {
        let file = File::open(self.resolve()?)?;
        let length = usize::try_from(bytes.end - bytes.start).expect("a block fits in memory");
        let mut block = vec![0; length];
        let read = file.read_exact_at(&mut block, bytes.start);
        // Asked last, so that it covers a change made during the read.
        if stat(&file.metadata()?)? != *expected {
            return Err(Fault::Changed);
        }
        read?;
        Ok(block.into())
    }

    pub fn draft(&self, staging: &Self) -> Result<Draft, Fault> {
        let (destination, staging) = (self.resolve()?, staging.resolve()?);
        make_folder(&staging)?;
        make_folder(destination.parent().unwrap_or(&destination))?;
        // Unlike a temporary file, the result has the permissions of any new file.
        let (file, path) = tempfile::Builder::new()
            .rand_bytes(12)
            .make_in(staging, |name| File::create_new(name))
            .map_err(while_writing)?
            .into_parts();
        Ok(Draft {
            path,
            file: BufWriter::with_capacity(64 << 10, file),
            unsynced_bytes: 0,
            destination,
        })
    }

    pub fn remove(&self) -> Result<(), Fault> {
        Ok(unless_missing(fs::remove_file(self.resolve()?))?)
    }

    pub fn remove_if_empty(&self) {
        if self.resolve().is_ok() {
            drop(fs::remove_dir(&self.path));
        }
    }

    /// A link is removed, and not what it leads to.
    pub fn remove_folder(&self, cancel: &CancelToken) -> Result<(), Fault> {
        self.resolve()?;
        if self.path.is_symlink() {
            return Ok(unless_missing(fs::remove_file(&self.path))?);
        }
        let children = match fs::read_dir(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            children => children?,
        };
        for child in children {
            cancel.check()?;
            let child = child?;
            if child.file_type()?.is_dir() {
                let (path, claim) = (child.path(), self.claim.clone());
                Self { path, claim }.remove_folder(cancel)?;
            } else {
                unless_missing(fs::remove_file(child.path()))?;
            }
        }
        Ok(unless_missing(fs::remove_dir_all(&self.path))?)
    }
}

pub struct Draft {
    path: TempPath,
    file: BufWriter<File>,
    unsynced_bytes: usize,
    destination: PathBuf,
}

impl Draft {
    pub fn append(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        self.file.write_all(bytes)?;
        self.unsynced_bytes += bytes.len();
        if self.unsynced_bytes >= SYNC_INTERVAL_BYTES {
            self.unsynced_bytes = 0;
            self.file.get_ref().sync_data()?;
        }
        Ok(())
    }

    pub fn finish(self, if_exists: IfExists) -> Result<(), Fault> {
        let destination = &self.destination;
        let file = (self.file.into_inner()).map_err(io::IntoInnerError::into_error)?;
        // Another owner's permissions could lock that owner out.
        if let Ok(replaced) = fs::metadata(destination)
            && replaced.uid() == file.metadata()?.uid()
        {
            // Some volumes have no permissions to keep.
            let _ = file.set_permissions(replaced.permissions());
        }
        file.sync_all()?;
        let renamed = match if_exists {
            IfExists::Replace => self.path.persist(destination).map_err(io::Error::from),
            IfExists::Fail => (self.path.persist_noclobber(destination))
                .or_else(|refusal| rename_if_free(refusal, destination)),
        };
        renamed.map_err(while_writing)?;
        Ok(sync_folder(destination.parent().unwrap_or(destination))?)
    }
}

/// For a volume with neither an exclusive rename nor hard links. Two writers that race may both
/// succeed there, and the file is still one of theirs, whole.
fn rename_if_free(refusal: PathPersistError, destination: &Path) -> io::Result<()> {
    if !is_unsupported(&refusal.error) {
        return Err(refusal.error);
    }
    if destination.try_exists()? {
        return Err(ErrorKind::AlreadyExists.into());
    }
    refusal.path.persist(destination)?;
    Ok(())
}

fn inode(path: &Path) -> Option<(u64, u64)> {
    let metadata = fs::metadata(path).ok()?;
    Some((metadata.dev(), metadata.ino()))
}

fn has_link_to(folder: &Path, wanted: (u64, u64), depth: usize) -> bool {
    let mut children = fs::read_dir(folder).into_iter().flatten().flatten();
    children.any(|child| {
        let path = child.path();
        inode(&path) == Some(wanted) || (depth > 0 && has_link_to(&path, wanted, depth - 1))
    })
}

fn out_of_claim() -> Fault {
    Fault::Invalid("a symbolic link leads out of the claim; put the file itself there".into())
}

fn is_unsupported(error: &io::Error) -> bool {
    let codes = [Errno::PERM, Errno::INVAL, Errno::NOSYS, Errno::OPNOTSUPP];
    Errno::from_io_error(error).is_some_and(|code| codes.contains(&code))
}

fn make_folder(folder: &Path) -> Result<(), Fault> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else {
        return Ok(());
    };
    make_folder(parent)?;
    match fs::create_dir(folder) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && !folder.is_dir() => Err(
            Fault::Invalid("a part of its path is not a folder; check its path".into()),
        ),
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(while_writing(error)),
        _ => sync_folder(parent).map_err(while_writing),
    }
}

/// Makes the folder's names durable.
fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        Err(error) if is_unsupported(&error) || error.kind() == ErrorKind::PermissionDenied => {
            Ok(())
        }
        synced => synced,
    }
}

fn stat(metadata: &Metadata) -> Result<Stat, Fault> {
    if !metadata.is_file() {
        let cause = "it is a folder, a device or a pipe; name a regular file";
        return Err(Fault::Invalid(cause.into()));
    }
    // An inode's number is left out, since two nodes that mount one volume may not agree on it.
    let (size_bytes, seconds, nanos) = (metadata.len(), metadata.mtime(), metadata.mtime_nsec());
    Ok(Stat {
        size_bytes,
        version: format!("{size_bytes}-{seconds}.{nanos:09}"),
    })
}

fn unless_missing(removed: io::Result<()>) -> io::Result<()> {
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

fn while_writing(error: io::Error) -> Fault {
    match Fault::from(error) {
        Fault::NotFound => Fault::Unavailable("its folder was removed meanwhile".into()),
        fault => fault,
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::symlink;

    use super::*;

    fn put(place: &Place, staging: &Place, if_exists: IfExists, text: &str) -> Result<(), Fault> {
        let mut draft = place.draft(staging)?;
        draft.append(text.as_bytes())?;
        draft.finish(if_exists)
    }

    #[test]
    fn no_link_leads_out_of_a_claim() {
        let root = tempfile::tempdir().unwrap();
        let (mount, outside) = (root.path().join("data"), root.path().join("data2"));
        for folder in [&mount, &outside] {
            fs::create_dir(folder).unwrap();
            fs::write(folder.join("file"), "x").unwrap();
        }
        symlink("file", mount.join("inner")).unwrap();
        symlink("../data2", mount.join("folder")).unwrap();
        symlink(outside.join("file"), mount.join("absolute")).unwrap();
        symlink(outside.join("new"), mount.join("dangling")).unwrap();
        let nameless = tempfile::tempfile().unwrap();
        symlink(
            format!("/proc/self/fd/{}", nameless.as_raw_fd()),
            mount.join("handle"),
        )
        .unwrap();
        let claim = Place::in_claim(&mount, "").unwrap();

        for path in [
            "folder/file",
            "folder/a/new",
            "absolute",
            "handle",
            "../data2/file",
        ] {
            let place = claim.join(path);
            let outcomes = [
                place.stat().map(drop),
                put(&place, &claim, IfExists::Replace, "y"),
                place.remove(),
                place.remove_folder(&CancelToken::default()),
            ];
            for outcome in outcomes {
                assert!(matches!(outcome, Err(Fault::Invalid(_))), "{path}");
            }
        }
        let names: Vec<_> = (claim.list().unwrap().into_iter().map(|entry| entry.name)).collect();
        assert!(
            names.len() == 2 && names.contains(&"inner".into()),
            "{names:?}"
        );
        put(&claim.join("dangling"), &claim, IfExists::Replace, "y").unwrap();
        claim.remove_folder(&CancelToken::default()).unwrap();
        assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
        assert_eq!(fs::read(outside.join("file")).unwrap(), b"x");
    }

    #[test]
    fn a_file_is_created_once_and_read_at_one_version() {
        let root = tempfile::tempdir().unwrap();
        let folder = Place::anywhere(root.path());
        let file = folder.join("a/b/file");
        put(&file, &folder, IfExists::Fail, "first").unwrap();
        assert_eq!(put(&file, &folder, IfExists::Fail, "x"), Err(Fault::Exists));
        let first = file.stat().unwrap();
        assert_eq!(file.read(&first, 1..4).unwrap(), "irs");

        put(&file, &folder, IfExists::Replace, "2nd").unwrap();
        assert_eq!(file.read(&first, 1..4), Err(Fault::Changed));
        assert_eq!(folder.list().unwrap(), [], "a draft was left");
    }

    #[test]
    fn a_volume_without_hard_links_still_keeps_the_first_file() {
        let root = tempfile::tempdir().unwrap();
        let destination = root.path().join("file");
        let create = |text: &str| {
            let mut file = tempfile::NamedTempFile::new_in(&root).unwrap();
            file.write_all(text.as_bytes()).unwrap();
            let (error, path) = (Errno::PERM.into(), file.into_temp_path());
            rename_if_free(PathPersistError { error, path }, &destination)
        };
        create("first").unwrap();
        assert_eq!(create("x").unwrap_err().kind(), ErrorKind::AlreadyExists);
        assert_eq!(fs::read(&destination).unwrap(), b"first");
    }
}
