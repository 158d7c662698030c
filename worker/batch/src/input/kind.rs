//! Tells what a file is from its start, and gives its text in UTF-8 or refuses it by name.

use std::io::{self, Cursor, Read};

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use serde::de::IgnoredAny;
use warmset_storage::StorageError;

use super::error::InputError;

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

/// The text, and whether that is the file's own bytes.
///
/// UTF-8 passes through untouched, with any byte-order mark, so that the index can hold offsets into
/// the file itself and a byte that is not UTF-8 is reported with its line.
pub fn open(source: impl Read + 'static) -> io::Result<(Box<dyn Read>, bool)> {
    let (mut head, mut file) = peek(source)?;
    let is_gzip = head.starts_with(GZIP_SIGNATURE);
    if is_gzip {
        (head, file) = peek(Gunzip(MultiGzDecoder::new(file)))?;
    }
    check_signature(&head)?;
    // JSON starts with an ASCII character, which in UTF-16 has one zero byte.
    let unmarked = match head[..] {
        [1..=127, 0, ..] => Some(UTF_16LE),
        [0, 1..=127, ..] => Some(UTF_16BE),
        _ => None,
    };
    let mut decoder = DecodeReaderBytesBuilder::new();
    let (decoded_head, text) = peek(decoder.encoding(unmarked).utf8_passthru(true).build(file))?;
    check_layout(&decoded_head)?;
    Ok((text, !is_gzip && decoded_head == head))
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

fn check_layout(head: &[u8]) -> Result<(), InputError> {
    let (text, _) = UTF_8.decode_with_bom_removal(head);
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
