//! Finds the records in a text: one object, an array, JSON lines, or objects simply in a row.
//!
//! It looks only at brackets, quotes and line starts, so a record with a wrong byte or word in it
//! ends where it would have ended without. Each piece is then decoded alone.

mod scanner;
#[cfg(test)]
mod tests;

use serde_json::value::RawValue;

use crate::event::json::{self, Syntax};
pub use scanner::Source;
use scanner::{BYTE_ORDER_MARK, Layout, Scanner};

/// What should be one JSON value, and the line that it begins on.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub bytes: &'a [u8],
    pub line: usize,
}

impl<'a> Piece<'a> {
    pub fn json(self) -> Result<&'a RawValue, Syntax> {
        json::read(self.bytes).map_err(|fault| Syntax { line: self.line + fault.line - 1, ..fault })
    }

    /// Visits the names, in their quotes, and the values of an object whose values may be broken.
    /// Returns false if it is no object, or broken itself.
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

/// Hands out the pieces of a text in order. No byte is scanned more than twice.
pub struct Splitter<S> {
    scanner: Scanner<S>,
    /// The length of the last piece, which the source still holds.
    handed_out: usize,
    line: usize,
    indent: usize,
    is_indenting: bool,
    /// So many of the next bytes were scanned as part of a value that then proved to be cut short.
    rescanned: usize,
    array: Option<Array>,
    has_array: bool,
    pieces: usize,
}

/// The array whose elements are being handed out.
struct Array {
    expects_element: bool,
    /// Where it began, if the text did with it.
    opened_text_on: Option<usize>,
    /// A broken last element can take the array's `]` with it.
    may_be_closed: bool,
}

impl<S: Source> Splitter<S> {
    pub fn new(source: S, first_line: usize) -> Self {
        Self {
            scanner: Scanner::new(source),
            handed_out: 0,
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
        let handed_out = std::mem::take(&mut self.handed_out);
        self.line += line_breaks(&self.scanner.source.held()[..handed_out]);
        self.release(handed_out);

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
        (self.handed_out, self.pieces) = (length, self.pieces + 1);
        let bytes = self.scanner.source.held()[..length].trim_ascii_end();
        if let Some(array) = &mut self.array {
            // With no comma between them, these are lines after a broken one.
            array.opened_text_on.take_if(|_| !array.expects_element);
            (array.expects_element, array.may_be_closed) = (false, bytes.ends_with(b"]"));
        }
        Some(Piece { bytes, line: self.line })
    }

    /// Passes over what stands between pieces, and returns the first byte of the next.
    fn skip_to_piece(&mut self) -> Option<u8> {
        loop {
            let byte = self.scanner.byte(0)?;
            let was_indenting = std::mem::take(&mut self.is_indenting);
            match (byte, &mut self.array) {
                (b'\n', _) => {
                    (self.line, self.indent, self.is_indenting) = (self.line + 1, 0, true)
                }
                // Rotating a log by truncation leaves zeros, and RFC 7464 puts 0x1E before a record.
                (b' ' | b'\t' | b'\r' | b'\x0c' | 0 | 0x1E, _) => {
                    self.indent += usize::from(was_indenting);
                    self.is_indenting = was_indenting;
                }
                (b',', Some(array)) => array.expects_element = true,
                (b',', None) if matches!(self.scanner.next_on_line(1), None | Some(b'\n')) => {}
                (b']', Some(_)) => self.array = None,
                (b'[', Some(Array { expects_element: true, .. })) => return Some(byte),
                (b'[', _) if self.scanner.opens_array() => {
                    let opened_text_on = (!self.has_array && self.pieces == 0).then_some(self.line);
                    self.array =
                        Some(Array { expects_element: true, opened_text_on, may_be_closed: false });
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

    /// After the last piece: fails if the text is one array that lacks its end, since no one
    /// record is to blame for that, and any number may be missing.
    pub fn finish(self) -> (S, Result<(), Syntax>) {
        let unclosed = self.array.filter(|array| !array.may_be_closed);
        let fault = unclosed
            .and_then(|array| array.opened_text_on)
            .map(|line| Syntax { cause: "an array without its ] is not JSON".into(), line });
        (self.scanner.source, fault.map_or(Ok(()), Err))
    }
}
