//! The hub's names for contents. They become paths, so only well-formed ones exist.

use std::fmt;
use std::io::{self, Read};

use sha1::Sha1;
use sha2::{Digest, Sha256};

/// One unchanging state of a model: a git commit, or a fingerprint of the same form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit(String);

impl Commit {
    pub fn parse(text: &str) -> Option<Self> {
        decode::<20>(text).map(|bytes| Self(hex::encode(bytes)))
    }

    pub fn from_digest(digest: &[u8; 32]) -> Self {
        Self(hex::encode(&digest[..20]))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Commit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What a file's contents hash to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    /// For a large file, which the hub stores outside git.
    Sha256([u8; 32]),
    /// For a small one: the SHA-1 of a header with its size, and its contents.
    GitBlob([u8; 20]),
}

impl Checksum {
    pub fn parse(text: &str) -> Option<Self> {
        decode(text)
            .map(Self::Sha256)
            .or_else(|| decode(text).map(Self::GitBlob))
    }

    pub fn hasher(self, size_bytes: u64) -> Hasher {
        match self {
            Self::Sha256(_) => Hasher::Sha256(Sha256::new()),
            Self::GitBlob(_) => {
                Hasher::GitBlob(Sha1::new_with_prefix(format!("blob {size_bytes}\0")))
            }
        }
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&match self {
            Self::Sha256(bytes) => hex::encode(bytes),
            Self::GitBlob(bytes) => hex::encode(bytes),
        })
    }
}

#[derive(Clone)]
pub enum Hasher {
    Sha256(Sha256),
    GitBlob(Sha1),
}

impl Hasher {
    pub fn update(&mut self, block: &[u8]) {
        match self {
            Self::Sha256(hasher) => hasher.update(block),
            Self::GitBlob(hasher) => hasher.update(block),
        }
    }

    /// Hashes one block from `source`, and returns its length: 0 at the end.
    pub fn read_from(&mut self, mut source: impl Read, block: &mut [u8]) -> io::Result<usize> {
        let count = source.read(block)?;
        self.update(&block[..count]);
        Ok(count)
    }

    pub fn checksum(&self) -> Checksum {
        match self.clone() {
            Self::Sha256(hasher) => Checksum::Sha256(hasher.finalize().into()),
            Self::GitBlob(hasher) => Checksum::GitBlob(hasher.finalize().into()),
        }
    }
}

fn decode<const BYTES: usize>(text: &str) -> Option<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    hex::decode_to_slice(text, &mut bytes).ok().map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checksums_agree_with_git_hash_object_and_sha256sum() {
        for known in [
            "ce013625030ba8dba906f756967f9e9ca394464a",
            "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03",
        ] {
            let mut hasher = Checksum::parse(known).unwrap().hasher(6);
            hasher.update(b"hello\n");
            assert_eq!(hasher.checksum().to_string(), known);
        }
    }

    #[test]
    fn a_path_is_neither_a_commit_nor_a_checksum() {
        let path = format!("../{}", "a".repeat(37));
        assert_eq!(Commit::parse(&path), None);
        assert_eq!(Checksum::parse(&path), None);
    }
}
