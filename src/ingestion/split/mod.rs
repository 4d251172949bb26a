//! Finds the records in a text: one object, an array, JSON lines, or concatenated objects.
//!
//! It looks only at brackets, quotes and line starts, so an invalid byte or word inside a record
//! does not change where the record ends. Each piece is then decoded separately.

mod scanner;
#[cfg(test)]
mod tests;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::event::json::{self, SyntaxError};
pub use scanner::Source;
use scanner::{BYTE_ORDER_MARK, Layout, Scanner};

/// Text that is expected to be one JSON value, and the line on which it starts.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub bytes: &'a [u8],
    pub line: usize,
}

impl<'a> Piece<'a> {
    pub fn json(self) -> Result<&'a RawValue, SyntaxError> {
        json::read(self.bytes)
            .map_err(|error| SyntaxError { line: self.line + error.line - 1, ..error })
    }

    /// Visits each member's name (with its quotes) and value. The values may be malformed. Returns
    /// false if the piece is not an object, or if the object's own structure is malformed.
    pub fn each_member(mut self, mut visit: impl FnMut(Piece<'a>, Piece<'a>)) -> bool {
        if !self.skip(b'{') {
            return false;
        }
        while !self.skip(b'}') {
            let name = self.take_value();
            if !name.bytes.starts_with(b"\"") || !self.skip(b':') {
                return false;
            }
            visit(name, self.take_value());
            self.skip(b',');
        }
        self.bytes.is_empty()
    }

    fn skip(&mut self, wanted: u8) -> bool {
        self.take(self.bytes.len() - self.bytes.trim_ascii_start().len());
        let is_there = self.bytes.first() == Some(&wanted);
        self.take(is_there.into());
        is_there
    }

    fn take_value(&mut self) -> Self {
        self.take(self.bytes.len() - self.bytes.trim_ascii_start().len());
        let length = match self.bytes.first() {
            Some(b'{' | b'[' | b'"') => Scanner::new(self.bytes).value(Layout::default()).end,
            _ => Scanner::new(self.bytes).find(0, |byte| matches!(byte, b',' | b'}')),
        };
        let value = self.take(length);
        Self { bytes: value.bytes.trim_ascii_end(), ..value }
    }

    fn take(&mut self, length: usize) -> Self {
        let (front, rest) = self.bytes.split_at(length);
        let taken = Self { bytes: front, line: self.line };
        *self = Self { bytes: rest, line: self.line + line_breaks(front) };
        taken
    }
}

fn line_breaks(bytes: &[u8]) -> usize {
    memchr::memchr_iter(b'\n', bytes).count()
}

/// Yields the pieces of a text in order. No byte is scanned more than three times.
pub struct Splitter<S> {
    scanner: Scanner<S>,
    /// The length of the last piece, which the source still holds.
    last_piece_len: usize,
    line: usize,
    indent: usize,
    is_indenting: bool,
    /// How many of the upcoming bytes were already scanned as part of a value that turned out to be
    /// truncated.
    rescanned: usize,
    array: Option<Array>,
    has_array: bool,
    pieces: usize,
}

/// The array whose elements are being yielded.
struct Array {
    expects_element: bool,
    /// The line of its `[`, if the text started with this array.
    start_line: Option<usize>,
    /// A malformed last element may have consumed the array's `]`.
    may_be_closed: bool,
}

impl Splitter<&[u8]> {
    /// Returns what [`Self::next_piece`] and [`Piece::json`] would. A well-formed object is read only
    /// once for both.
    pub fn next_value(&mut self) -> Option<(Piece<'_>, Result<&RawValue, SyntaxError>)> {
        // Within text that has failed before, each try could read on to the same distant error.
        if self.skip_to_piece()? == b'{' && self.rescanned == 0 {
            let mut decoder = serde_json::Deserializer::from_slice(self.scanner.source);
            if let Ok(object) = <&RawValue>::deserialize(&mut decoder) {
                return Some((self.take_piece(object.get().len()), Ok(object)));
            }
        }
        self.next_piece().map(|piece| (piece, piece.json()))
    }
}

impl<S: Source> Splitter<S> {
    pub fn new(source: S, first_line: usize) -> Self {
        Self {
            scanner: Scanner::new(source),
            last_piece_len: 0,
            line: first_line,
            indent: 0,
            is_indenting: true,
            rescanned: 0,
            array: None,
            has_array: false,
            pieces: 0,
        }
    }

    pub fn next_piece(&mut self) -> Option<Piece<'_>> {
        let in_array = |this: &Self| this.array.is_some();
        let length = match self.skip_to_piece()? {
            first if first == b'{' || (in_array(self) && matches!(first, b'[' | b'"')) => {
                let extent = self.scanner.value(Layout {
                    indent: Some(self.indent),
                    in_array: in_array(self),
                    is_rescan: self.rescanned > 0,
                });
                self.rescanned = self.rescanned.max(extent.scanned);
                extent.end
            }
            _ if in_array(self) => {
                self.scanner.find(1, |b| matches!(b, b',' | b']' | b'{' | b'\n'))
            }
            _ => self.scanner.find(1, |byte| byte == b'\n'),
        };
        Some(self.take_piece(length))
    }

    fn take_piece(&mut self, length: usize) -> Piece<'_> {
        (self.last_piece_len, self.pieces) = (length, self.pieces + 1);
        let bytes = self.scanner.source.held()[..length].trim_ascii_end();
        if let Some(array) = &mut self.array {
            // With no comma before this piece, the text is not one array but separate lines, the
            // first of which was malformed.
            array.start_line.take_if(|_| !array.expects_element);
            (array.expects_element, array.may_be_closed) = (false, bytes.ends_with(b"]"));
        }
        Piece { bytes, line: self.line }
    }

    /// Skips the separators between pieces, and returns the first byte of the next piece.
    fn skip_to_piece(&mut self) -> Option<u8> {
        let last_piece_len = std::mem::take(&mut self.last_piece_len);
        self.line += line_breaks(&self.scanner.source.held()[..last_piece_len]);
        self.release(last_piece_len);
        loop {
            let byte = self.scanner.byte(0)?;
            let was_indenting = std::mem::take(&mut self.is_indenting);
            match (byte, &mut self.array) {
                (b'\n', _) => {
                    (self.line, self.indent, self.is_indenting) = (self.line + 1, 0, true)
                }
                // Log rotation by truncation leaves NUL bytes, and RFC 7464 puts 0x1E before each
                // record.
                (b' ' | b'\t' | b'\r' | b'\x0c' | 0 | 0x1E, _) => {
                    self.indent += usize::from(was_indenting);
                    self.is_indenting = was_indenting;
                }
                (b',', Some(array)) => array.expects_element = true,
                (b',', None) if matches!(self.scanner.next_on_line(1), None | Some(b'\n')) => {}
                (b']', Some(_)) => self.array = None,
                (b'[', Some(Array { expects_element: true, .. })) => return Some(byte),
                (b'[', _) if self.scanner.opens_array() => {
                    let start_line = (!self.has_array && self.pieces == 0).then_some(self.line);
                    self.array =
                        Some(Array { expects_element: true, start_line, may_be_closed: false });
                    self.has_array = true;
                }
                _ if self.scanner.has_byte_order_mark(0) => {
                    self.release(BYTE_ORDER_MARK.len() - 1);
                    self.is_indenting = was_indenting;
                }
                _ => return Some(byte),
            }
            self.release(1);
        }
    }

    fn release(&mut self, bytes: usize) {
        self.scanner.source.release(bytes);
        self.rescanned = self.rescanned.saturating_sub(bytes);
    }

    /// False for one value that is not in an array.
    pub fn is_batch(&self) -> bool {
        self.has_array || self.pieces > 1
    }

    /// Call after the last piece. Fails if the text is a single unterminated array: that error
    /// belongs to no one record, and any number of records may be missing.
    pub fn finish(self) -> (S, Result<(), SyntaxError>) {
        let unclosed = self.array.filter(|array| !array.may_be_closed);
        let error = unclosed
            .and_then(|array| array.start_line)
            .map(|line| SyntaxError { cause: "an array without its ] is not JSON".into(), line });
        (self.scanner.source, error.map_or(Ok(()), Err))
    }
}
