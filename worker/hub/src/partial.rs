//! An unfinished download on disk: a sparse file, and a journal of the ranges that it holds.
//!
//! A range goes in the journal only once its bytes are durable, so the journal is true even after a
//! loss of power. That matters for a bucket's files, which have no checksum.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

pub struct Partial {
    data: PathBuf,
    journal: PathBuf,
}

impl Partial {
    /// `stem` is the path of both files without their extensions.
    pub fn at(stem: &Path) -> Self {
        Self {
            data: stem.with_extension("data"),
            journal: stem.with_extension("ranges"),
        }
    }

    pub fn path(&self) -> &Path {
        &self.data
    }

    pub fn open(&self) -> io::Result<File> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false);
        options.open(&self.data)
    }

    /// The ranges that are saved, of a file of this size. They are in order and do not touch.
    pub fn saved(&self, size_bytes: u64) -> Vec<Range<u64>> {
        let limit = fs::metadata(&self.data).map_or(0, |found| found.len().min(size_bytes));
        parse(
            &fs::read_to_string(&self.journal).unwrap_or_default(),
            limit,
        )
    }

    /// Gets ready to add to what is saved, and returns that.
    pub fn resume(&self, size_bytes: u64) -> io::Result<Vec<Range<u64>>> {
        let saved = self.saved(size_bytes);
        // It may end in half a line, or name bytes of a file that has since been removed.
        if self.journal.exists() {
            let mut journal = File::create(&self.journal)?;
            journal.write_all(saved.iter().map(line).collect::<String>().as_bytes())?;
            journal.sync_data()?;
        }
        let data = self.open()?;
        if data.metadata()?.len() > size_bytes {
            data.set_len(size_bytes)?;
        }
        Ok(saved)
    }

    /// Takes over a file that holds the start of this one.
    pub fn adopt(&self, start: &Path) -> io::Result<()> {
        fs::write(&self.journal, line(&(0..fs::metadata(start)?.len())))?;
        fs::rename(start, &self.data)
    }

    /// Records that `range` has been written to `data`, which is from [`Self::open`].
    pub fn save(&self, data: &File, range: &Range<u64>) -> io::Result<()> {
        data.sync_data()?;
        let mut journal = (File::options().append(true).create(true)).open(&self.journal)?;
        journal.write_all(line(range).as_bytes())
    }

    /// Forgets all that is saved, and frees its space.
    pub fn clear(&self) -> io::Result<()> {
        self.remove_journal()?;
        self.open()?.set_len(0)
    }

    pub fn remove_journal(&self) -> io::Result<()> {
        remove_if_present(&self.journal)
    }
}

pub fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

fn line(range: &Range<u64>) -> String {
    format!("{} {}\n", range.start, range.end)
}

fn parse(journal: &str, limit: u64) -> Vec<Range<u64>> {
    let range = |line: &str| {
        let (start, end) = line.strip_suffix('\n')?.split_once(' ')?;
        let range = start.parse().ok()?..limit.min(end.parse().ok()?);
        (!range.is_empty()).then_some(range)
    };
    let mut ranges: Vec<_> = journal.split_inclusive('\n').filter_map(range).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        if touches {
            last.end = last.end.max(next.end);
        }
        touches
    });
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_lines_about_bytes_that_exist_are_believed() {
        let journal = "40 50\n0 10\n10 20\n5 12\n\0\0\n9 3\n90 120\n130 140\n60 7";
        assert_eq!(parse(journal, 100), [0..20, 40..50, 90..100]);
    }

    #[test]
    fn a_journal_does_not_outlive_its_data() {
        let folder = tempfile::tempdir().unwrap();
        let partial = Partial::at(&folder.path().join("file"));
        fs::write(&partial.journal, "0 10\n").unwrap();
        assert!(partial.resume(30).unwrap().is_empty());
        partial.open().unwrap().set_len(30).unwrap();
        assert!(partial.saved(30).is_empty());
    }
}
