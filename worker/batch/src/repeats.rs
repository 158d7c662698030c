//! Finds the lines that repeat a `custom_id`, in little memory however many lines there are.
//!
//! Digests of the ids are dealt into temporary files, so that equal ones meet in the same file. Then
//! one file at a time is searched.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::path::Path;

use sha2::{Digest, Sha256};

use super::index::read_array;

/// A million ids then take half a MiB at a time, and the most that a batch may have take 50 MiB.
const PILES: usize = 128;
const PILE_BUFFER_BYTES: usize = 4 << 10;

pub struct Repeats<'a> {
    scratch: &'a Path,
    piles: Vec<Option<BufWriter<File>>>,
}

/// A request whose `custom_id` an earlier line has.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Repeat {
    pub position: u64,
    pub first_line: u64,
}

pub struct Pile(BufWriter<File>);

impl<'a> Repeats<'a> {
    pub fn new(scratch: &'a Path) -> Self {
        Self {
            scratch,
            piles: (0..PILES).map(|_| None).collect(),
        }
    }

    /// Call it in the order of the input.
    pub fn note(&mut self, custom_id: &str, position: u64, line_number: u64) -> io::Result<()> {
        let digest = Sha256::digest(custom_id);
        let pile = match &mut self.piles[usize::from(digest[16]) % PILES] {
            Some(pile) => pile,
            none => {
                let file = tempfile::tempfile_in(self.scratch)?;
                none.insert(BufWriter::with_capacity(PILE_BUFFER_BYTES, file))
            }
        };
        pile.write_all(&digest[..16])?;
        pile.write_all(&position.to_le_bytes())?;
        pile.write_all(&line_number.to_le_bytes())
    }

    pub fn into_piles(self) -> impl Iterator<Item = Pile> {
        self.piles.into_iter().flatten().map(Pile)
    }
}

impl Pile {
    pub fn search(self, mut found: impl FnMut(Repeat) -> io::Result<()>) -> io::Result<()> {
        let mut file = self.0.into_inner()?;
        file.rewind()?;
        let mut notes = BufReader::new(file);
        let mut first_lines = HashMap::<[u8; 16], u64>::new();
        while !notes.fill_buf()?.is_empty() {
            let digest = read_array(&mut notes)?;
            let position = u64::from_le_bytes(read_array(&mut notes)?);
            let line_number = u64::from_le_bytes(read_array(&mut notes)?);
            let first_line = *first_lines.entry(digest).or_insert(line_number);
            if first_line != line_number {
                found(Repeat {
                    position,
                    first_line,
                })?;
            }
        }
        Ok(())
    }
}
