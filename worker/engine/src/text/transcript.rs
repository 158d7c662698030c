//! An answer's text, decoded a few tokens at a time.

use super::Codec;
use super::stops::Stops;

/// Enough of a prompt to hold one whole character, however it was split into tokens.
const CONTEXT_TOKENS: usize = 4;

/// A token's text depends on its neighbours, so new tokens are decoded together with the ones
/// before them, whose own text is then taken off.
pub(crate) struct Transcript {
    text: String,
    prompt_tokens: usize,
    context_start: usize,
    /// Tokens before this are in `text`, or are the prompt's.
    decoded_end: usize,
    previewed_bytes: usize,
}

impl Transcript {
    /// For an answer that is a text of its own.
    pub(crate) fn after(prompt: &[u32]) -> Self {
        Self {
            text: String::new(),
            prompt_tokens: prompt.len(),
            context_start: prompt.len(),
            decoded_end: prompt.len(),
            previewed_bytes: 0,
        }
    }

    /// For an answer that continues its prompt, and so keeps the space before its first word.
    pub(crate) fn continuing(prompt: &[u32], codec: &Codec) -> Self {
        // A context that began inside a character would spoil every byte token that follows it.
        let is_whole = |&start: &usize| {
            !codec
                .decode(&prompt[start..])
                .contains(char::REPLACEMENT_CHARACTER)
        };
        let mut starts = prompt.len().saturating_sub(CONTEXT_TOKENS)..prompt.len();
        Self {
            context_start: starts.find(is_whole).unwrap_or(prompt.len()),
            ..Self::after(prompt)
        }
    }

    /// Whether the text now holds a stop string. If so, it is cut there.
    pub(crate) fn reaches_stop(&mut self, tokens: &[u32], stops: &Stops, codec: &Codec) -> bool {
        // With nothing to look for, decoding waits until the end.
        let Some(longest) = stops.strings.iter().map(String::len).max() else {
            return false;
        };
        let settled = self.text.len();
        self.text.push_str(&self.pending(tokens, codec));
        let from = self
            .text
            .floor_char_boundary(settled.saturating_sub(longest));
        let found = (stops.strings.iter())
            .filter_map(|stop| Some(from + self.text[from..].find(stop)?))
            .chain(self.find_special_stop(tokens, stops, codec))
            .min();
        if let Some(start) = found {
            self.text.truncate(start);
            self.decoded_end = tokens.len();
        } else if self.text.ends_with(char::REPLACEMENT_CHARACTER) {
            // The rest of this character may be in the next token.
            self.text.truncate(settled);
        } else if self.text.len() > settled {
            (self.context_start, self.decoded_end) = (self.decoded_end, tokens.len());
        }
        found.is_some()
    }

    /// Where in the text a stop string begins that names a special token, which the text leaves out.
    fn find_special_stop(&self, tokens: &[u32], stops: &Stops, codec: &Codec) -> Option<usize> {
        let longest = stops
            .with_special
            .iter()
            .map(|(stop, _)| stop.len())
            .max()?;
        let first = tokens.len().saturating_sub(longest + CONTEXT_TOKENS);
        let tail = codec.decode_with_special(&tokens[first.max(self.prompt_tokens)..]);
        let starts = stops.with_special.iter().filter_map(|(stop, shown)| {
            let (_, after) = tail.split_once(stop)?;
            let start = self.text.len().saturating_sub(shown.len() + after.len());
            Some(self.text.floor_char_boundary(start))
        });
        starts.min().map(|start| start.max(self.previewed_bytes))
    }

    /// The text that is new since the last call, less any end that may yet change or turn out to begin
    /// a stop string. What it gives, joined, is always the start of the finished text.
    pub(crate) fn preview(&mut self, tokens: &[u32], stops: &Stops, codec: &Codec) -> &str {
        if self.decoded_end < tokens.len() {
            let new = self.pending(tokens, codec);
            if !new.is_empty() && !new.ends_with(char::REPLACEMENT_CHARACTER) {
                self.text.push_str(&new);
                (self.context_start, self.decoded_end) = (self.decoded_end, tokens.len());
            }
        }
        let unshown = &self.text[self.previewed_bytes..];
        let begins_stop = |&at: &usize| stops.may_begin_with(&unshown[at..]);
        let mut starts = unshown.char_indices().map(|(at, _)| at);
        let safe_bytes = starts.find(begins_stop).unwrap_or(unshown.len());
        self.previewed_bytes += safe_bytes;
        &unshown[..safe_bytes]
    }

    pub(crate) fn finish(self, tokens: &[u32], codec: &Codec) -> String {
        let pending = self.pending(tokens, codec);
        self.text + &pending
    }

    fn pending(&self, tokens: &[u32], codec: &Codec) -> String {
        let context = codec.decode(&tokens[self.context_start..self.decoded_end]);
        match codec
            .decode(&tokens[self.context_start..])
            .strip_prefix(&context)
        {
            Some(new) => new.to_owned(),
            None => codec.decode(&tokens[self.decoded_end..]),
        }
    }
}
