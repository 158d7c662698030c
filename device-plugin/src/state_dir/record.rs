//! A small JSON file in the state folder, with a version.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::ensure;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    record: T,
}

/// With no file, the record is empty.
pub fn load<T: DeserializeOwned + Default>(path: &Path, version: u32) -> anyhow::Result<T> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(T::default()),
        bytes => bytes?,
    };
    let found = serde_json::from_slice::<Versioned<IgnoredAny>>(&bytes)?.version;
    ensure!(
        found == version,
        "it has version {found}, and this release reads version {version}"
    );
    Ok(serde_json::from_slice(&bytes)?)
}

/// A crash leaves the old record or the new one.
pub fn save(path: &Path, version: u32, record: &impl Serialize) -> io::Result<()> {
    let text = serde_json::to_string_pretty(&Versioned { version, record })?;
    let draft_path = path.with_extension("draft");
    let mut draft = File::create(&draft_path)?;
    writeln!(draft, "{text}")?;
    draft.sync_all()?;
    fs::rename(draft_path, path)?;
    (path.parent()).map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}
