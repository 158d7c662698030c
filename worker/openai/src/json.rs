//! Reads a line's JSON in bounded memory, and says what is wrong with it if it is damaged.

use serde_json::Value;

use super::rejection::{Rejection, Result};

/// A parsed value takes about 100 bytes, however short it is. This many hold a prompt of a million
/// token ids.
const MAX_VALUES: usize = 1_200_000;
/// A list or an object takes about 400 bytes more. This many hold a chat of a million tokens.
const MAX_CONTAINERS: usize = 200_000;

pub fn parse(text: &str) -> Result<Value> {
    check_size(text)?;
    serde_json::from_str(text).map_err(|error| {
        let rest = text.get(error.column().saturating_sub(1)..);
        // Python writes these for a table's empty cells.
        if rest.is_some_and(|rest| rest.starts_with("NaN") || rest.starts_with("Infinity")) {
            return invalid(format!(
                "NaN and Infinity are not JSON (column {}); write null, or leave the field out",
                error.column()
            ));
        }
        // The parser saw this line alone, so its own line number would mislead.
        let cause = error.to_string().replace("at line 1 column", "at column");
        let cause = cause.replace("recursion limit exceeded", "nested more than 127 deep");
        invalid(format!(
            "not valid JSON ({cause}); write one whole request on each line"
        ))
    })
}

pub fn invalid(message: impl Into<String>) -> Rejection {
    Rejection::line("invalid_json_line", message)
}

/// Counts what the parser would build, before it builds any of it.
fn check_size(text: &str) -> Result<()> {
    if text.len() <= MAX_CONTAINERS {
        return Ok(());
    }
    let (mut values, mut containers, mut in_string) = (0, 0, false);
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b'[' | b'{' if !in_string => containers += 1,
            b',' | b':' if !in_string => values += 1,
            _ => {}
        }
    }
    let excess = if containers > MAX_CONTAINERS {
        format!("{MAX_CONTAINERS} JSON lists and objects")
    } else if values + containers > MAX_VALUES {
        format!("{MAX_VALUES} JSON keys and values")
    } else {
        return Ok(());
    };
    let message = format!("over the limit of {excess}; shorten it");
    Err(Rejection::line("line_too_long", message))
}

/// `text` with U+FFFD for each escape that is half of a surrogate pair, if it has any. JavaScript
/// and Java leave one when they cut a string inside an emoji.
pub fn without_lone_surrogates(text: &str) -> Option<String> {
    const ESCAPE_BYTES: usize = r"\u0000".len();
    let unit = |at: usize| {
        let digits = text.get(at..at + ESCAPE_BYTES)?.strip_prefix(r"\u")?;
        u16::from_str_radix(digits, 16).ok()
    };
    let (mut repaired, mut copied, mut next) = (String::new(), 0, 0);
    for at in memchr::memchr_iter(b'\\', text.as_bytes()) {
        if at < next {
            continue;
        }
        next = match (unit(at), unit(at + ESCAPE_BYTES)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => at + 2 * ESCAPE_BYTES,
            (Some(0xd800..=0xdfff), _) => {
                repaired.extend([&text[copied..at], r"\ufffd"]);
                copied = at + ESCAPE_BYTES;
                copied
            }
            _ => at + 2,
        };
    }
    (copied > 0).then(|| repaired + &text[copied..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(item: &str, count: usize) -> String {
        format!("[{}]", vec![item; count].join(","))
    }

    #[test]
    fn tiny_values_are_refused_just_past_the_stated_limits() {
        for (item, most) in [("0", MAX_VALUES), ("[]", MAX_CONTAINERS - 1)] {
            assert!(check_size(&list(item, most)).is_ok(), "{item}");
            let refusal = parse(&list(item, most + 1)).unwrap_err();
            assert!(refusal.message().contains("over the limit"), "{item}");
        }
        let quoted = serde_json::to_string(&"\\\"[,".repeat(MAX_CONTAINERS + 1)).unwrap();
        assert!(parse(&quoted).is_ok());
    }

    #[test]
    fn only_half_of_a_pair_is_replaced() {
        let text = r#""\ud83d\ud83d\uDE00 \\ud83d \ude00\n\ud83d""#;
        let repaired = parse(&without_lone_surrogates(text).unwrap()).unwrap();
        assert_eq!(repaired, "\u{fffd}😀 \\ud83d \u{fffd}\n\u{fffd}");
        assert_eq!(without_lone_surrogates(r#""\ud83d\ude00 \é""#), None);
    }
}
