//! The two places that files are downloaded from.

use std::ops::Range;

use bytes::Bytes;
use warmset_storage::CancelToken;

use super::digest::Commit;
use super::error::{ModelError, Result};
use super::listing::RemoteFile;
use super::repository::Repository;
use super::stored::Stored;

pub enum Remote {
    Hub(Repository),
    Bucket(Stored),
}

/// A reply's bytes as they arrive. It has at least one block, and may end before its range does.
pub struct Body<'a> {
    /// The server has ignored the range, and sends the file from its start.
    pub is_whole_file: bool,
    pub blocks: Box<dyn Iterator<Item = Result<Bytes>> + 'a>,
}

impl Remote {
    /// Asks for a range of a file.
    pub fn open<'a>(
        &'a self,
        commit: &Commit,
        file: &'a RemoteFile,
        bytes: Range<u64>,
        cancel: &'a CancelToken,
    ) -> Result<Body<'a>> {
        match self {
            Self::Hub(repository) => {
                let end = Some(bytes.end).filter(|&end| end < file.size_bytes);
                let mut reply = repository.open(commit, &file.name, bytes.start, end, cancel)?;
                Ok(Body {
                    is_whole_file: !reply.is_partial(),
                    blocks: Box::new(std::iter::repeat_with(move || reply.expect_block())),
                })
            }
            Self::Bucket(stored) => Ok(Body {
                is_whole_file: false,
                blocks: Box::new(stored.stream(&file.name, bytes, cancel)?.map(Ok)),
            }),
        }
    }

    /// A bucket has no checksum that holds for every upload. Each of its replies names the object's
    /// version instead.
    pub fn has_checksums(&self) -> bool {
        matches!(self, Self::Hub(_))
    }

    pub fn mismatch(&self, file: &RemoteFile) -> ModelError {
        match self {
            Self::Hub(repository) => repository.hub.unavailable(&format!(
                "sent a {} that does not match its checksum",
                file.name
            )),
            Self::Bucket(_) => ModelError::Changed,
        }
    }
}
