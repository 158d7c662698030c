//! A chunk: the output lines that one worker finished between two commits.
//!
//! ```text
//! 000000000100-000000000106-9f86d081884c7d65.jsonl
//!     {"requests":[100,101,105]}
//!     the output line of request 100
//!     …
//! ```
//!
//! Its requests need not be consecutive, so one long answer does not keep the others from being
//! saved. Its name holds the first, one past the last, and a digest of the list.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::outcome::Outcome;
use super::short_digest;

/// A chunk lies within one block of requests, and each block has a folder. So finding the chunks of
/// a range never takes a listing of the whole job's.
const BLOCK_REQUESTS: u64 = 10_000;

pub fn block_of(position: u64) -> u64 {
    position / BLOCK_REQUESTS
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub first: u64,
    pub end: u64,
    digest: String,
}

#[derive(Serialize, Deserialize)]
struct Header {
    requests: Vec<u64>,
}

impl Name {
    /// `None` for a file that is no chunk.
    pub fn parse(file_name: &str) -> Option<Self> {
        let mut parts = file_name.strip_suffix(".jsonl")?.splitn(3, '-');
        let name = Self {
            first: parts.next()?.parse().ok()?,
            end: parts.next()?.parse().ok()?,
            digest: parts.next()?.to_owned(),
        };
        (name.to_string() == file_name).then_some(name)
    }

    fn of(requests: &[u64], header: &str) -> Option<Self> {
        Some(Self {
            first: *requests.first()?,
            end: requests.last()?.checked_add(1)?,
            digest: short_digest(header),
        })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:012}-{:012}-{}.jsonl",
            self.first, self.end, self.digest
        )
    }
}

/// `lines` are in order, and there is at least one.
pub fn encode(lines: &[(u64, String)]) -> (Name, Vec<u8>) {
    let requests = lines.iter().map(|&(position, _)| position).collect();
    let header = Header { requests };
    let first_line = serde_json::to_string(&header).expect("numbers can be written as JSON");
    let texts = lines.iter().map(|(_, line)| line.as_str());
    let texts: Vec<_> = [first_line.as_str()]
        .into_iter()
        .chain(texts)
        .chain([""])
        .collect();
    let name = Name::of(&header.requests, &first_line).expect("a chunk has a line");
    (name, texts.join("\n").into_bytes())
}

/// `None` unless the chunk is whole and is the one that `name` stands for.
pub fn decode(name: &Name, bytes: &[u8]) -> Option<Vec<(u64, Outcome)>> {
    let mut lines = str::from_utf8(bytes).ok()?.strip_suffix('\n')?.split('\n');
    let first_line = lines.next()?;
    let Header { requests } = serde_json::from_str(first_line).ok()?;
    if Name::of(&requests, first_line)? != *name || !requests.is_sorted_by(|a, b| a < b) {
        return None;
    }
    let outcomes = lines.map(|line| Outcome::parse(line.to_owned()));
    let outcomes: Vec<_> = outcomes.collect::<Option<_>>()?;
    (outcomes.len() == requests.len()).then(|| requests.into_iter().zip(outcomes).collect())
}
