//! The hub's names for contents. They become paths, so only well-formed ones exist.

use std::fmt;

use sha1::Sha1;
use sha2::digest::DynDigest;
use sha2::{Digest, Sha256};

/// One unchanging state of a model: a git commit, or a fingerprint of the same form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit(String);

impl Commit {
    pub fn parse(text: &str) -> Option<Self> {
        is_hex(text, 40).then(|| Self(text.to_ascii_lowercase()))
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

/// What a file's contents hash to. For a large file, which the hub stores outside git, that is their
/// SHA-256. For a small one it is git's SHA-1 of a header with their size, and then of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checksum(String);

impl Checksum {
    pub fn parse(text: &str) -> Option<Self> {
        (is_hex(text, 64) || is_hex(text, 40)).then(|| Self(text.to_ascii_lowercase()))
    }

    pub fn hasher(&self, size_bytes: u64) -> Box<dyn DynDigest> {
        match self.0.len() {
            64 => Box::new(Sha256::new()),
            _ => Box::new(Sha1::new_with_prefix(format!("blob {size_bytes}\0"))),
        }
    }

    /// Leaves `hasher` unusable.
    pub fn matches(&self, hasher: &mut dyn DynDigest) -> bool {
        self.0 == hex::encode(hasher.finalize_reset())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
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
            let checksum = Checksum::parse(known).unwrap();
            let mut hasher = checksum.hasher(6);
            hasher.update(b"hello\n");
            assert!(checksum.matches(&mut *hasher));
        }
    }

    #[test]
    fn a_path_is_neither_a_commit_nor_a_checksum() {
        let path = format!("../{}", "a".repeat(37));
        assert_eq!(Commit::parse(&path), None);
        assert_eq!(Checksum::parse(&path), None);
    }
}
