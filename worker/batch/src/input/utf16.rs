//! UTF-16 as UTF-8, with its damage left to be seen.

use std::io::{self, BufRead, BufReader, Read};

use super::InputError;

/// Stands for half a character. It is never in UTF-8, so its line gets an error and no answer.
const DAMAGE: u8 = 0xff;

pub struct Utf16<R> {
    source: BufReader<R>,
    to_unit: fn([u8; 2]) -> u16,
    is_at_line_start: bool,
    text: io::Cursor<Vec<u8>>,
}

impl<R: Read> Utf16<R> {
    pub fn new(source: R, to_unit: fn([u8; 2]) -> u16) -> Self {
        Self {
            source: BufReader::new(source),
            to_unit,
            is_at_line_start: true,
            text: io::Cursor::default(),
        }
    }

    fn decode_block(&mut self) -> io::Result<Vec<u8>> {
        const BLOCK_BYTES: u64 = 16 << 10;
        let mut bytes = Vec::new();
        (self.source.by_ref().take(BLOCK_BYTES)).read_to_end(&mut bytes)?;
        // A surrogate pair stays in one block.
        while (bytes.len() as u64) < 2 * BLOCK_BYTES
            && (bytes.last_chunk()).is_some_and(|&pair| (self.to_unit)(pair) & 0xfc00 == 0xd800)
            && !self.source.fill_buf()?.is_empty()
        {
            self.source.by_ref().take(2).read_to_end(&mut bytes)?;
        }
        let (pairs, odd_byte) = bytes.as_chunks();
        for &pair in pairs {
            // All the lines from here on would read as one, in other characters.
            if self.is_at_line_start && pair == *b"{\"" {
                return Err(InputError::MixedEncodings.into());
            }
            self.is_at_line_start = matches!((self.to_unit)(pair), 0x0a | 0x0d);
        }
        let mut text = Vec::with_capacity(pairs.len());
        for decoded in char::decode_utf16(pairs.iter().copied().map(self.to_unit)) {
            match decoded {
                Ok(character) => text.extend(character.encode_utf8(&mut [0; 4]).bytes()),
                Err(_) => text.push(DAMAGE),
            }
        }
        text.extend(odd_byte.iter().map(|_| DAMAGE));
        Ok(text)
    }
}

impl<R: Read> Read for Utf16<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.text.fill_buf()?.is_empty() {
            self.text = io::Cursor::new(self.decode_block()?);
        }
        self.text.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(file: &[u8]) -> io::Result<Vec<u8>> {
        let mut text = Vec::new();
        Utf16::new(file, u16::from_le_bytes).read_to_end(&mut text)?;
        Ok(text)
    }

    fn encode(text: &str) -> Vec<u8> {
        text.encode_utf16().flat_map(u16::to_le_bytes).collect()
    }

    #[test]
    fn a_character_may_lie_across_two_blocks() {
        let text = format!("a{}", "🐈".repeat(20_000));
        assert_eq!(decode(&encode(&text)).unwrap(), text.as_bytes());
    }

    #[test]
    fn damage_is_never_read_as_text() {
        assert_eq!(decode(b"a\0\x3d\xd8b\0c").unwrap(), b"a\xffb\xff");
        let appended = [&encode("{}\r\n")[..], b"{\"a\": 1}\n{\"a\": 2}\n"].concat();
        let refusal = decode(&appended).unwrap_err().to_string();
        assert!(refusal.contains("UTF-16") && refusal.contains("UTF-8"));
    }
}
