//! Tells what a file is from its start, and gives its text in UTF-8 or refuses it by name.

use std::io::{self, Cursor, Read};

use flate2::read::MultiGzDecoder;
use serde::de::IgnoredAny;
use warmset_storage::StorageError;

use super::utf16::Utf16;
use super::{BYTE_ORDER_MARK, MAX_REQUESTS};

/// How much of a file's start is looked at to tell what it is.
const HEAD_BYTES: u64 = 64 << 10;
const GZIP_SIGNATURE: &[u8] = b"\x1f\x8b";
/// A tar archive has this after its first file's name and attributes.
const TAR_SIGNATURE: (usize, &[u8]) = (257, b"ustar");

const SIGNATURES: &[(&[u8], InputError)] = &[
    (GZIP_SIGNATURE, InputError::Packed("gzip twice")),
    (b"\x28\xb5\x2f\xfd", InputError::Packed("zstd")),
    (b"\xfd7zXZ", InputError::Packed("xz")),
    (b"BZh", InputError::Packed("bzip2")),
    (
        b"PK\x03\x04",
        InputError::Other("a zip archive or a spreadsheet"),
    ),
    (b"PAR1", InputError::Other("a Parquet file")),
    (b"\xff\xfe\0\0", InputError::Utf32),
    (b"\0\0\xfe\xff", InputError::Utf32),
];

/// Why a file as a whole is not a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InputError {
    #[error("it is compressed with {0}; unpack it first")]
    Packed(&'static str),
    #[error("it is {0}, not JSON Lines; write one JSON request on each line")]
    Other(&'static str),
    #[error("it is in UTF-32; save it as UTF-8")]
    Utf32,
    #[error(
        "it begins in UTF-16 and goes on in UTF-8; save each part as UTF-8, and join them again"
    )]
    MixedEncodings,
    #[error("it is a JSON array, not JSON Lines; convert it with: jq -c '.[]'")]
    JsonArray,
    #[error("it is JSON spread over several lines, not JSON Lines; convert it with: jq -c .")]
    IndentedJson,
    #[error("it is empty; write one JSON request on each line")]
    Empty,
    #[error("it is a gzip file that is cut off or damaged; compress or upload it again")]
    DamagedGzip,
    #[error("it has more than {MAX_REQUESTS} requests; split it")]
    TooManyRequests,
}

impl From<InputError> for io::Error {
    fn from(error: InputError) -> Self {
        Self::other(error)
    }
}

/// The text, and whether that is the file's own bytes.
pub fn open(source: impl Read + 'static) -> io::Result<(Box<dyn Read>, bool)> {
    let (mut head, mut text) = peek(source)?;
    let is_gzip = head.starts_with(GZIP_SIGNATURE);
    if is_gzip {
        (head, text) = peek(Gunzip(MultiGzDecoder::new(text)))?;
    }
    check_signature(&head)?;
    // UTF-8 is not decoded, so bytes that are not UTF-8 are reported with their line.
    let utf16 = utf16(&head);
    if let Some(to_unit) = utf16 {
        (head, text) = peek(Utf16::new(text, to_unit))?;
    }
    check_layout(&head)?;
    Ok((text, !is_gzip && utf16.is_none()))
}

/// Tells damage in the file from a failure to fetch it.
struct Gunzip<R>(MultiGzDecoder<R>);

impl<R: Read> Read for Gunzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0
            .read(buffer)
            .map_err(|error| match error.downcast::<StorageError>() {
                Ok(error) => io::Error::other(error),
                Err(_) => InputError::DamagedGzip.into(),
            })
    }
}

/// The start of `source`, and all of it.
fn peek(mut source: impl Read + 'static) -> io::Result<(Vec<u8>, Box<dyn Read>)> {
    let mut head = Vec::new();
    source.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(source))))
}

fn check_signature(head: &[u8]) -> Result<(), InputError> {
    let (before, after) = head.split_at(TAR_SIGNATURE.0.min(head.len()));
    if after.starts_with(TAR_SIGNATURE.1) && before.ends_with(b"\0") {
        return Err(InputError::Other("a tar archive"));
    }
    if let [1..=127, 0, 0, 0, ..] | [0, 0, 0, 1..=127, ..] = head {
        return Err(InputError::Utf32);
    }
    let known = SIGNATURES.iter().find(|(start, _)| head.starts_with(start));
    known.map_or(Ok(()), |&(_, error)| Err(error))
}

/// JSON starts with an ASCII character, which in UTF-16 has one zero byte.
fn utf16(head: &[u8]) -> Option<fn([u8; 2]) -> u16> {
    match head {
        [0xff, 0xfe, ..] | [1..=127, 0, ..] => Some(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=127, ..] => Some(u16::from_be_bytes),
        _ => None,
    }
}

fn check_layout(head: &[u8]) -> Result<(), InputError> {
    let text = String::from_utf8_lossy(head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(head));
    let mut lines = text
        .split(['\n', '\r'])
        .map(str::trim)
        .filter(|line| !line.is_empty());
    let Some(first) = lines.next() else {
        return if (head.len() as u64) < HEAD_BYTES {
            Err(InputError::Empty)
        } else {
            Ok(())
        };
    };
    // One bad line at the top of a real batch matches none of these, and gets its own error line.
    let is_one_value = serde_json::from_str::<IgnoredAny>(&text)
        .err()
        .is_none_or(|error| error.is_eof());
    let opens_with = |line: &str, next: &[char]| {
        (line.strip_prefix('{')).is_some_and(|rest| rest.trim_start().starts_with(next))
    };
    let is_object = |line| opens_with(line, &['"', '}']);
    let has_objects = is_object(first) || lines.clone().any(is_object);
    if first.starts_with('[') && is_one_value {
        Err(InputError::JsonArray)
    } else if first == "{" && lines.next().is_some_and(|second| second.starts_with('"')) {
        Err(InputError::IndentedJson)
    } else if has_objects {
        Ok(())
    } else if opens_with(first, &['\'']) {
        Err(InputError::Other(
            "in Python's notation, with single quotes",
        ))
    } else if head.contains(&0) {
        Err(InputError::Other("binary data"))
    } else if first.contains([',', ';', '\t']) {
        Err(InputError::Other("a table, such as CSV"))
    } else {
        Err(InputError::Other("plain text"))
    }
}
