//! A request's stop strings.
//!
//! A stop string can only end in a token that has its last byte, which spares most tokens the
//! decoding that a search takes.

use crate::text::Codec;

pub(crate) struct Stops {
    pub strings: Vec<String>,
    /// Those that name a special token, each with what an answer's text would show of it.
    pub with_special: Vec<(String, String)>,
    last_bytes: ByteSet,
}

impl Stops {
    pub(crate) fn new(strings: &[String], codec: &Codec) -> Self {
        let shown = (strings.iter()).map(|stop| (stop.clone(), codec.without_special(stop)));
        Self {
            strings: strings.to_vec(),
            with_special: shown.filter(|(stop, shown)| stop != shown).collect(),
            last_bytes: ByteSet::of(strings.iter().filter_map(|stop| stop.bytes().next_back())),
        }
    }

    /// Whether an answer whose text ends in `text` may be part of the way through a stop string.
    pub(crate) fn may_begin_with(&self, text: &str) -> bool {
        let shown = self.with_special.iter().map(|(_, shown)| shown);
        (self.strings.iter().chain(shown)).any(|stop| stop.starts_with(text))
    }
}

/// A set of bytes, in which some stand for one another.
#[derive(Clone, Copy)]
struct ByteSet(u64);

impl ByteSet {
    /// Tells a token with no text from one that has not been looked at.
    const KNOWN: u64 = 1 << 63;
    /// A part of a character reads as U+FFFD, so all that is not ASCII is alike.
    const NOT_ASCII: u64 = 1 << 62;

    fn of(bytes: impl Iterator<Item = u8>) -> Self {
        let bit = |byte: u8| {
            if byte.is_ascii() {
                1 << (byte % 62)
            } else {
                Self::NOT_ASCII
            }
        };
        Self(bytes.fold(0, |set, byte| set | bit(byte)))
    }
}

/// The bytes in each token's text, learnt when it is first drawn.
pub(crate) struct TokenBytes(Vec<u64>);

impl TokenBytes {
    pub(crate) fn new(vocab: usize) -> Self {
        Self(vec![0; vocab])
    }

    pub(crate) fn may_end(&mut self, token: u32, stops: &Stops, codec: &Codec) -> bool {
        let wanted = stops.last_bytes;
        let known = &mut self.0[token as usize];
        if wanted.0 != 0 && *known == 0 {
            *known = ByteSet::KNOWN | ByteSet::of(codec.token_text(token).bytes()).0;
        }
        *known & wanted.0 != 0
    }
}
