//! Reads the files that are named on the command line.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// The contents of a file, or of stdin for `-`. It is `None` if there are more than `max_bytes`.
pub fn read(path: &Path, max_bytes: u64) -> io::Result<Option<Vec<u8>>> {
    let source: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(File::open(path)?),
    };
    let mut bytes = Vec::new();
    let size = source.take(max_bytes + 1).read_to_end(&mut bytes)?;
    Ok((size as u64 <= max_bytes).then_some(bytes))
}
