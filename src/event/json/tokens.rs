//! Tokenises JSON that is known to be well-formed and compact, keeping each token's original text.

use std::borrow::Cow;

#[derive(Clone, Copy, Debug)]
pub enum Token<'a> {
    Object,
    Array,
    /// Closes the innermost object or array.
    End,
    /// A string, or a member's name.
    Text(Text<'a>),
    Number(&'a str),
    Bool(bool),
    Null,
}

/// A JSON string as it was written.
#[derive(Clone, Copy, Debug)]
pub struct Text<'a> {
    quoted: &'a str,
    escaped: bool,
}

impl<'a> Text<'a> {
    pub fn quoted(self) -> &'a str {
        self.quoted
    }

    pub fn decode(self) -> Cow<'a, str> {
        if self.escaped {
            Cow::Owned(serde_json::from_str(self.quoted).unwrap_or_default())
        } else {
            Cow::Borrowed(&self.quoted[1..self.quoted.len() - 1])
        }
    }
}

pub struct Tokens<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Tokens<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { text, at: 0 }
    }

    /// Whether the token that was just read is a member's name.
    pub(super) fn is_after_name(&self) -> bool {
        self.text.as_bytes().get(self.at) == Some(&b':')
    }

    /// Consumes the next complete value, and returns its text.
    pub(super) fn value(&mut self) -> &'a str {
        self.skip_separator();
        let (bytes, start, mut depth) = (self.text.as_bytes(), self.at, 0);
        if !matches!(bytes.get(start), Some(b'{' | b'[')) {
            self.next();
            return &self.text[start..self.at];
        }
        while let Some(byte) = bytes.get(self.at) {
            self.at = if *byte == b'"' { string_end(bytes, self.at).0 } else { self.at + 1 };
            match byte {
                b'{' | b'[' => depth += 1,
                b'}' | b']' if depth == 1 => break,
                b'}' | b']' => depth -= 1,
                _ => {}
            }
        }
        &self.text[start..self.at]
    }

    fn skip_separator(&mut self) {
        if let Some(b',' | b':') = self.text.as_bytes().get(self.at) {
            self.at += 1;
        }
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = Token<'a>;

    #[inline]
    fn next(&mut self) -> Option<Token<'a>> {
        self.skip_separator();
        let (bytes, start) = (self.text.as_bytes(), self.at);
        let (token, length) = match bytes.get(start)? {
            b'{' => (Token::Object, 1),
            b'[' => (Token::Array, 1),
            b'}' | b']' => (Token::End, 1),
            b't' => (Token::Bool(true), 4),
            b'f' => (Token::Bool(false), 5),
            b'n' => (Token::Null, 4),
            b'"' => {
                let (end, escaped) = string_end(bytes, start);
                let quoted = &self.text[start..end];
                (Token::Text(Text { quoted, escaped }), quoted.len())
            }
            _ => {
                let rest = &bytes[start..];
                let end = rest.iter().position(|byte| matches!(byte, b',' | b'}' | b']'));
                let length = end.unwrap_or(rest.len());
                (Token::Number(&self.text[start..start + length]), length)
            }
        };
        self.at += length;
        Some(token)
    }
}

/// Returns the end of the string that opens at `start`, and whether it contains an escape.
#[inline]
pub(super) fn string_end(bytes: &[u8], start: usize) -> (usize, bool) {
    let (mut at, mut escaped) = (start + 1, false);
    loop {
        at += plain_prefix(bytes.get(at..).unwrap_or_default());
        match bytes.get(at) {
            Some(b'"') => return (at + 1, escaped),
            Some(_) => (at, escaped) = (at + 2, true),
            None => return (bytes.len(), escaped),
        }
    }
}

/// The number of bytes before the first quote or backslash. Most strings are too short to repay a
/// call of `memchr`, so their first bytes are compared eight at a time.
#[inline]
fn plain_prefix(bytes: &[u8]) -> usize {
    const ONES: u64 = u64::MAX / 255;
    let mut at = 0;
    for word in bytes.as_chunks().0.iter().take(6) {
        // The lowest bit that this sets is the top bit of the first byte that equals `byte`.
        let find = |byte: u8| {
            let differences = u64::from_le_bytes(*word) ^ (ONES * u64::from(byte));
            differences.wrapping_sub(ONES) & !differences & ONES << 7
        };
        match find(b'"') | find(b'\\') {
            0 => at += 8,
            found => return at + found.trailing_zeros() as usize / 8,
        }
    }
    memchr::memchr2(b'"', b'\\', &bytes[at..]).map_or(bytes.len(), |offset| at + offset)
}
