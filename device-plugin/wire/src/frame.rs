//! Messages as lines of JSON.

use std::io::{self, BufRead, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest line, with its newline. The largest work and the largest bounded report both fit.
pub const MAX_MESSAGE_BYTES: usize = 1024 * 1024;

/// Why a conversation cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the other side hung up")]
    Closed,
    #[error("a message is longer than the limit of {MAX_MESSAGE_BYTES} bytes")]
    TooLong,
    /// It keeps only the place, because the parser's own words may quote a prompt.
    #[error("a message is malformed at byte {offset}")]
    Malformed { offset: usize },
    #[error("the device plugin refused this worker: {0}")]
    Refused(String),
    #[error("the conversation did not open with a greeting in a protocol that this release speaks")]
    Handshake,
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Malformed {
            offset: error.column(),
        }
    }
}

/// The line for `message`, with its newline.
pub fn encode(message: &impl Serialize) -> Result<Vec<u8>, Error> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    if line.len() > MAX_MESSAGE_BYTES {
        return Err(Error::TooLong);
    }
    Ok(line)
}

/// The message in `line`.
pub fn decode<M: DeserializeOwned>(line: &[u8]) -> Result<M, Error> {
    Ok(serde_json::from_slice(line)?)
}

/// Waits for the next message. It never buffers more than [`MAX_MESSAGE_BYTES`].
pub fn read<M: DeserializeOwned>(reader: &mut impl BufRead) -> Result<M, Error> {
    let mut line = Vec::new();
    (reader.take(MAX_MESSAGE_BYTES as u64)).read_until(b'\n', &mut line)?;
    match line.last() {
        Some(b'\n') => decode(&line),
        _ if line.len() == MAX_MESSAGE_BYTES => Err(Error::TooLong),
        _ => Err(Error::Closed),
    }
}

/// Sends `message`.
pub fn write(writer: &mut impl Write, message: &impl Serialize) -> Result<(), Error> {
    Ok(writer.write_all(&encode(message)?)?)
}

#[cfg(test)]
mod tests {
    use warmset_core::limits::{MAX_PROMPTS, MAX_RESULT_BYTES};
    use warmset_core::{Failure, PromptResult, Reason, Report};

    use super::*;
    use crate::{TaskId, ToPlugin};

    #[test]
    fn a_line_at_the_limit_passes_and_one_byte_more_does_not() {
        let longest = "a".repeat(MAX_MESSAGE_BYTES - "\"\"\n".len());
        let line = encode(&longest).unwrap();
        assert_eq!(read::<String>(&mut &line[..]).unwrap(), longest);
        assert!(matches!(encode(&(longest + "a")), Err(Error::TooLong)));
    }

    #[test]
    fn an_endless_line_is_refused() {
        let mut endless = io::BufReader::new(io::repeat(b' '));
        assert!(matches!(read::<String>(&mut endless), Err(Error::TooLong)));
    }

    #[test]
    fn a_line_that_is_cut_off_is_a_hang_up() {
        assert!(matches!(read::<u32>(&mut &b"12"[..]), Err(Error::Closed)));
    }

    #[test]
    fn an_error_does_not_quote_the_message() {
        let error = decode::<ToPlugin>(br#"{"hello":{"protocol":"a secret"}}"#).unwrap_err();
        assert!(!format!("{error} {error:?}").contains("secret"));
    }

    #[test]
    fn the_largest_bounded_report_fits() {
        let long = "\"".repeat(2 * MAX_RESULT_BYTES / MAX_PROMPTS);
        let failure = Failure::new(Reason::Other("A".repeat(64)), &long);
        let result = PromptResult {
            text: Some(long),
            ..PromptResult::failed(u64::MAX, failure.clone())
        };
        let report = Report {
            results: vec![result; MAX_PROMPTS],
            ..Report::failed(failure)
        };
        let message = ToPlugin::Report {
            task: TaskId("0".repeat(36)),
            report: report.bounded(),
        };
        assert!(encode(&message).unwrap().len() > MAX_RESULT_BYTES);
    }
}
