//! Finds the lines that repeat a `custom_id`, in little memory however many lines there are.
//!
//! Digests of the ids are partitioned into temporary files, so that equal ones meet in the same file.
//! Then one file at a time is searched.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::path::Path;

use sha2::{Digest, Sha256};

use super::index::read_array;

/// A million ids then take half a MiB at a time, and the most that a batch may have take 50 MiB.
const PARTITIONS: u8 = 128;
const BUFFER_BYTES: usize = 4 << 10;

/// The ids of an input, by the number of their partition.
#[derive(Default)]
pub struct Ids(HashMap<u8, BufWriter<File>>);

impl Ids {
    /// Call it in the order of the input.
    pub fn add(&mut self, scratch: &Path, id: &str, position: u64, line: u64) -> io::Result<()> {
        let digest = Sha256::digest(id);
        let partition = match self.0.entry(digest[16] % PARTITIONS) {
            Entry::Occupied(partition) => partition.into_mut(),
            Entry::Vacant(entry) => {
                let file = tempfile::tempfile_in(scratch)?;
                entry.insert(BufWriter::with_capacity(BUFFER_BYTES, file))
            }
        };
        partition.write_all(&digest[..16])?;
        partition.write_all(&position.to_le_bytes())?;
        partition.write_all(&line.to_le_bytes())
    }

    pub fn into_partitions(self) -> impl Iterator<Item = BufWriter<File>> {
        self.0.into_values()
    }
}

/// Gives `found` the position of each duplicate in `partition`, and the first line that has its id.
pub fn search(
    partition: BufWriter<File>,
    found: impl Fn(u64, u64) -> io::Result<()>,
) -> io::Result<()> {
    let mut ids = BufReader::new(partition.into_inner()?);
    ids.rewind()?;
    let mut first_lines = HashMap::<[u8; 16], u64>::new();
    while !ids.fill_buf()?.is_empty() {
        let digest = read_array(&mut ids)?;
        let position = u64::from_le_bytes(read_array(&mut ids)?);
        let line = u64::from_le_bytes(read_array(&mut ids)?);
        let first_line = *first_lines.entry(digest).or_insert(line);
        if first_line != line {
            found(position, first_line)?;
        }
    }
    Ok(())
}
