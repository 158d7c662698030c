//! Gives tests the files that the first release wrote. The README beside this crate describes them.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde_json::Value;

const RELEASE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/8fbb558");

/// The model cache of the namespace `team`, within the node's state folder.
pub const CACHE: &str = "node/v1/caches/team.f33375cf-9a87-44fb-9434-b6edb632552f";
/// The only model in that cache, and the one that every stored job names.
pub const MODEL: &str = "hf://test/micro";
pub const MODEL_COMMIT: &str = "f328c823c78485d2b752cbbed0bb5d859b5479db";

/// Git keeps no modification times, but the formats depend on those of inputs and cached blobs.
/// All of those files were dated 2000-01-01.
const MODIFIED: Duration = Duration::from_hours(262_968);

/// Returns the path of a stored file or folder, which the caller must not change.
pub fn path(name: &str) -> PathBuf {
    Path::new(RELEASE).join(name)
}

/// Returns the stored objects of one kind, which is named by its plural.
///
/// # Panics
/// If there is no such kind, or an object is not a valid `K`.
pub fn resources<K: DeserializeOwned>(plural: &str) -> Vec<K> {
    let file = File::open(path(&format!("resources/{plural}.yaml"))).unwrap();
    let mut list: Value = serde_yaml::from_reader(file).unwrap();
    serde_json::from_value(list["items"].take()).unwrap()
}

/// Copies what a stored folder holds into `destination`, as the release left it.
///
/// # Panics
/// If there is no such folder, or the copy fails.
pub fn restore(name: &str, destination: &Path) {
    fs::create_dir_all(destination).unwrap();
    for entry in fs::read_dir(path(name)).unwrap() {
        let entry = entry.unwrap();
        let (kind, copy) = (
            entry.file_type().unwrap(),
            destination.join(entry.file_name()),
        );
        if kind.is_dir() {
            restore(&format!("{name}/{}", entry.file_name().display()), &copy);
        } else if kind.is_symlink() {
            symlink(fs::read_link(entry.path()).unwrap(), copy).unwrap();
        } else {
            fs::copy(entry.path(), &copy).unwrap();
            let time = SystemTime::UNIX_EPOCH + MODIFIED;
            File::open(copy).unwrap().set_modified(time).unwrap();
        }
    }
}
