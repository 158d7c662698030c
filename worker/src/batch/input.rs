//! Reads a batch file as numbered lines, however it was saved.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::IgnoredAny;

/// The longest line, in UTF-8. A prompt of a million tokens is about half of this.
pub const MAX_LINE_BYTES: usize = 8 << 20;
/// How much of a file's start is looked at to tell what it is.
const HEAD_BYTES: u64 = 64 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// Some Windows tools end a text file with this byte.
const END_OF_FILE_MARK: &[u8] = b"\x1a";

const SIGNATURES: &[(&[u8], InputError)] = &[
    (b"\x1f\x8b", InputError::Packed("gzip")),
    (b"\x28\xb5\x2f\xfd", InputError::Packed("zstd")),
    (b"\xfd7zXZ", InputError::Packed("xz")),
    (b"BZh9", InputError::Packed("bzip2")),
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
    #[error("it is a JSON array, not JSON Lines; convert it with: jq -c '.[]'")]
    JsonArray,
    #[error("it is JSON spread over several lines, not JSON Lines; convert it with: jq -c .")]
    IndentedJson,
    #[error("it is empty; write one JSON request on each line")]
    Empty,
}

/// A line that is not blank.
#[derive(Debug, PartialEq, Eq)]
pub struct Line {
    /// From 1, as an editor counts.
    pub number: u64,
    /// Only the line's start, if it is too long.
    pub bytes: Vec<u8>,
    pub is_too_long: bool,
}

pub struct Lines {
    text: Box<dyn BufRead>,
    number: u64,
    /// The last line ended in CR, so an LF now belongs to it.
    follows_return: bool,
}

impl Lines {
    /// Refuses what is plainly not JSON Lines, so that it gets one error and not one for each line.
    pub fn new(source: impl Read + 'static) -> anyhow::Result<Self> {
        let (head, source) = peek(source)?;
        if let Some(&(_, error)) = SIGNATURES.iter().find(|(start, _)| head.starts_with(start)) {
            return Err(error.into());
        }
        let decoded = DecodeReaderBytesBuilder::new()
            .encoding(unmarked_utf16(&head))
            // Bytes that are not UTF-8 are reported with their line, not replaced.
            .utf8_passthru(true)
            .strip_bom(true)
            .build(source);
        let (head, text) = peek(decoded)?;
        check_layout(&head)?;
        Ok(Self {
            text: Box::new(BufReader::new(text)),
            number: 0,
            follows_return: false,
        })
    }

    pub fn read(&mut self) -> io::Result<Option<Line>> {
        while let Some(mut line) = self.read_any()? {
            // Files that were joined keep their marks in the middle.
            let content = line
                .bytes
                .strip_prefix(END_OF_FILE_MARK)
                .unwrap_or(&line.bytes);
            let content = content.strip_prefix(BYTE_ORDER_MARK).unwrap_or(content);
            if line.is_too_long || !content.trim_ascii().is_empty() {
                line.bytes.drain(..line.bytes.len() - content.len());
                return Ok(Some(line));
            }
        }
        Ok(None)
    }

    /// Reads up to LF, CRLF or CR, and keeps no more than the limit.
    fn read_any(&mut self) -> io::Result<Option<Line>> {
        self.number += 1;
        let mut line = Line {
            number: self.number,
            bytes: Vec::new(),
            is_too_long: false,
        };
        if std::mem::take(&mut self.follows_return) && self.text.fill_buf()?.starts_with(b"\n") {
            self.text.consume(1);
        }
        loop {
            let block = self.text.fill_buf()?;
            if block.is_empty() {
                return Ok(Some(line).filter(|line| !line.bytes.is_empty()));
            }
            let end = memchr::memchr2(b'\n', b'\r', block);
            let length = end.unwrap_or(block.len());
            let room = MAX_LINE_BYTES - line.bytes.len();
            line.bytes.extend_from_slice(&block[..length.min(room)]);
            line.is_too_long |= length > room;
            if let Some(end) = end {
                self.follows_return = block[end] == b'\r';
                self.text.consume(end + 1);
                return Ok(Some(line));
            }
            self.text.consume(length);
        }
    }
}

/// The start of `source`, and all of it.
fn peek(mut source: impl Read) -> io::Result<(Vec<u8>, impl Read)> {
    let mut head = Vec::new();
    source.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(source)))
}

/// JSON starts with an ASCII character, which in UTF-16 has one zero byte.
fn unmarked_utf16(head: &[u8]) -> Option<&'static Encoding> {
    match head {
        [1..=127, 0, ..] => Some(UTF_16LE),
        [0, 1..=127, ..] => Some(UTF_16BE),
        _ => None,
    }
}

fn check_layout(head: &[u8]) -> Result<(), InputError> {
    let text = String::from_utf8_lossy(head);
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
    let has_objects = first.starts_with('{') || lines.clone().any(|line| line.starts_with('{'));
    if first.starts_with('[') && is_one_value {
        Err(InputError::JsonArray)
    } else if first == "{" && lines.next().is_some_and(|second| second.starts_with('"')) {
        Err(InputError::IndentedJson)
    } else if has_objects {
        Ok(())
    } else if first.contains([',', ';', '\t']) {
        Err(InputError::Other("a table, such as CSV"))
    } else {
        Err(InputError::Other("plain text or binary data"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn read_all(bytes: impl Into<Vec<u8>>) -> anyhow::Result<Vec<Line>> {
        let mut lines = Lines::new(Cursor::new(bytes.into()))?;
        Ok(std::iter::from_fn(|| lines.read().unwrap()).collect())
    }

    #[test]
    fn other_formats_are_refused_by_name() {
        for (file, name) in [
            (&b"\x1f\x8b\x08\0"[..], "gzip"),
            (b"\xff\xfe\0\0{\0\0\0", "UTF-32"),
            (b"[{\"a\": 1}, {\"a\": 2}]", "JSON array"),
            (
                b"\xef\xbb\xbf[\r\n{\"a\": 1},\r\n{\"a\": 2}\r\n]\r\n",
                "JSON array",
            ),
            (b"{\n  \"a\": 1\n}\n{\n  \"a\": 2\n}\n", "several lines"),
            (b"custom_id;prompt\na;hello\n", "CSV"),
            (b"What is the capital of France?\n", "plain text"),
            (b"\xef\xbb\xbf \r\n\n", "empty"),
        ] {
            let message = read_all(file).unwrap_err().to_string();
            assert!(message.contains(name), "{name}: {message}");
        }
    }

    #[test]
    fn a_bad_first_line_does_not_condemn_the_file() {
        for first in ["[1, 2]", "id,prompt", "{", "{\"a\":"] {
            assert_eq!(
                read_all(format!("{first}\n{{}}\n{{}}\n")).unwrap().len(),
                3,
                "{first}"
            );
        }
    }

    #[test]
    fn a_line_past_the_limit_is_flagged_and_the_next_is_whole() {
        let longest = format!("{{{}", "a".repeat(MAX_LINE_BYTES - 1));
        let lines = read_all(format!("{longest}\r\n{longest}a\r\n{{}}")).unwrap();
        let seen: Vec<_> = lines
            .iter()
            .map(|line| (line.number, line.bytes.len(), line.is_too_long))
            .collect();
        assert_eq!(
            seen,
            [
                (1, MAX_LINE_BYTES, false),
                (2, MAX_LINE_BYTES, true),
                (3, 2, false)
            ]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn lines_and_their_numbers_do_not_depend_on_how_the_file_was_saved(
            rows in prop::collection::vec((0..3_u64, "\\{\"[a-zé猫🐈\u{2028} ]{0,9}\"\\}"), 1..6),
            newline in prop::sample::select(&["\n", "\r\n", "\r"]),
            mark in prop::sample::select(&["", "\u{feff}"]),
            encoding in 0..3,
            ends_in_newline: bool,
        ) {
            let (mut text, mut expected) = (Vec::new(), Vec::new());
            for (blank_lines, row) in &rows {
                text.extend((0..*blank_lines).map(|_| " "));
                text.push(row);
                let bytes = row.clone().into_bytes();
                expected.push(Line { number: text.len() as u64, bytes, is_too_long: false });
            }
            text.extend(ends_in_newline.then_some(""));
            let text = format!("{mark}{}", text.join(newline));
            let file: Vec<u8> = match encoding {
                0 => text.into_bytes(),
                1 => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                _ => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            };
            prop_assert_eq!(read_all(file).unwrap(), expected);
        }
    }
}
