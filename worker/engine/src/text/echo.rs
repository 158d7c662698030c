//! A prompt, put back into words to stand before its answer, and where its tokens are in a text.

use super::{Codec, windows};
use crate::Echo;

impl Codec {
    /// `tokens` are not empty, and are those of `text` if there is one.
    pub(crate) fn echo(&self, text: Option<String>, tokens: &[u32]) -> Echo {
        let offsets = text.as_ref().and_then(|text| self.offsets(text, tokens));
        let text = text.unwrap_or_else(|| self.decode_with_special(tokens));
        let counted = || {
            let bytes: Vec<_> = tokens.iter().map(|&id| self.token_bytes(id)).collect();
            character_offsets(&text, bytes.iter().map(|token| &token[..]))
        };
        Echo {
            first_token: self.token_bytes(tokens[0]),
            offsets: offsets.unwrap_or_else(counted),
            text,
        }
    }

    fn offsets(&self, text: &str, tokens: &[u32]) -> Option<Vec<usize>> {
        let tokenizer = self.tokenizer();
        let spans = windows::spans(&tokenizer, text, tokens.len())?;
        let [_, after] = self.enclosing(&tokenizer)?;
        let mut offsets = vec![0; tokens.len().checked_sub(spans.len() + after.len())?];
        let (mut reached, mut counted_bytes, mut characters) = (0, 0, 0);
        for span in spans {
            // Some tokenizers leave a token's first space out of its place.
            let start = span.bytes.start.min(reached);
            let start = text.floor_char_boundary(start).max(counted_bytes);
            characters += text[counted_bytes..start].chars().count();
            offsets.push(characters);
            (reached, counted_bytes) = (reached.max(span.bytes.end), start);
        }
        offsets.resize(tokens.len(), text.chars().count());
        Some(offsets)
    }
}

/// For each of the tokens that `text` was decoded from, the number of the character that it starts
/// in. Tokens past the end of the text, as those of a stop string are, get its length.
pub(crate) fn character_offsets<'a>(
    text: &str,
    tokens: impl Iterator<Item = &'a [u8]> + Clone,
) -> Vec<usize> {
    let joined: Vec<u8> = tokens.clone().flatten().copied().collect();
    // Each invalid sequence is decoded as one U+FFFD.
    let lengths = joined.utf8_chunks().flat_map(|chunk| {
        let invalid = Some(chunk.invalid().len()).filter(|&bytes| bytes > 0);
        chunk.valid().chars().map(char::len_utf8).chain(invalid)
    });
    let ends = lengths.scan(0, |end, bytes| {
        *end += bytes;
        Some(*end)
    });
    // Some tokenizers drop the space that a text starts with.
    let dropped = usize::from(joined.starts_with(b" ") && !text.starts_with(' '));
    let (mut ends, length) = (ends.skip(dropped).peekable(), text.chars().count());
    let (mut start, mut characters) = (0, 0);
    let offsets = tokens.map(|token| {
        while ends.next_if(|&end| end <= start).is_some() {
            characters += 1;
        }
        start += token.len();
        length.min(characters)
    });
    offsets.collect()
}
