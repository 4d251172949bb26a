//! Finds where one value ends. For well-formed JSON that is exact, whatever its layout.

pub(super) const BYTE_ORDER_MARK: [u8; 3] = [0xEF, 0xBB, 0xBF];
const MAX_NAME_BYTES: usize = 40;

/// Bytes that may still be arriving.
pub trait Source {
    /// What has been read, and not yet released.
    fn held(&self) -> &[u8];
    /// Returns false at the end of the input.
    fn read_more(&mut self) -> bool;
    fn release(&mut self, bytes: usize);
}

impl Source for &[u8] {
    fn held(&self) -> &[u8] {
        self
    }

    fn read_more(&mut self) -> bool {
        false
    }

    fn release(&mut self, bytes: usize) {
        *self = &self[bytes..];
    }
}

/// Hints for finding the start of the next record if this one is never closed.
#[derive(Clone, Copy, Default)]
pub(super) struct Layout {
    /// The indentation of the value's first line. A later line that opens a value and is not
    /// indented further may be the next record.
    pub indent: Option<usize>,
    pub in_array: bool,
    /// Whether these bytes were scanned before. If so, a line that may be the next record is always
    /// treated as one, which keeps the running time linear.
    pub is_rescan: bool,
}

pub(super) struct Extent {
    pub end: usize,
    /// How far the scan went. This is past `end` if the text after the value was first assumed to
    /// be part of it.
    pub scanned: usize,
}

pub(super) struct Scanner<S> {
    pub source: S,
    open: Brackets,
    /// Whether this value is still on its first line.
    is_on_first_line: bool,
}

impl<S: Source> Scanner<S> {
    pub fn new(source: S) -> Self {
        Self { source, open: Brackets::default(), is_on_first_line: true }
    }

    pub fn byte(&mut self, at: usize) -> Option<u8> {
        while at >= self.source.held().len() && self.source.read_more() {}
        self.source.held().get(at).copied()
    }

    /// The offset of the first matching byte from `at` on, or the end of the input if there is
    /// none.
    pub fn find(&mut self, mut at: usize, is_wanted: impl Fn(u8) -> bool) -> usize {
        while self.byte(at).is_some() {
            let rest = &self.source.held()[at..];
            match rest.iter().position(|byte| is_wanted(*byte)) {
                Some(offset) => return at + offset,
                None => at += rest.len(),
            }
        }
        self.source.held().len()
    }

    pub fn next_on_line(&mut self, at: usize) -> Option<u8> {
        let at = self.find(at, |byte| !matches!(byte, b' ' | b'\t' | b'\r'));
        self.byte(at)
    }

    pub fn has_byte_order_mark(&mut self, at: usize) -> bool {
        (at..).zip(BYTE_ORDER_MARK).all(|(at, byte)| self.byte(at) == Some(byte))
    }

    /// Whether the leading `[` opens an array, rather than a line such as `[INFO] up`.
    pub fn opens_array(&mut self) -> bool {
        let first = self.find(1, |byte| !byte.is_ascii_whitespace());
        if matches!(self.byte(first), None | Some(b'{' | b'[' | b'"' | b']')) {
            return true;
        }
        let after_word = self.find(first, |b| !b.is_ascii_alphanumeric() && !b"+-.".contains(&b));
        let next = self.find(after_word, |byte| !byte.is_ascii_whitespace());
        match self.byte(next) {
            Some(b']') => matches!(self.next_on_line(next + 1), None | Some(b'\n')),
            next => next == Some(b','),
        }
    }

    /// The extent of the leading object, array or string.
    pub fn value(&mut self, layout: Layout) -> Extent {
        self.open.clear();
        self.is_on_first_line = true;
        let (mut at, mut previous) = (0, b':');
        // The first line that could be either the next record or part of this one. If this value
        // never closes, it is cut there.
        let mut ambiguous_line = None;
        while let Some(byte) = self.byte(at) {
            let mut next = at + 1;
            match byte {
                b'"' if let Some(length) = plain_string(&self.source.held()[next..]) => {
                    next += length
                }
                b'"' => match self.string_end(next, layout) {
                    Ok(end) => next = end,
                    Err(cut) => return cut_at(cut, ambiguous_line),
                },
                b'\n' => {
                    let takes_value = self.open.takes_value_after(previous);
                    let may_be_record;
                    (next, may_be_record) = self.next_line(at, layout, takes_value);
                    self.is_on_first_line = false;
                    if may_be_record {
                        if layout.is_rescan || !takes_value {
                            break;
                        }
                        ambiguous_line.get_or_insert(at);
                    }
                }
                // This element lacks its `}`, and the next element starts here.
                b'{' if layout.in_array && previous == b',' && self.open.arrays == 0 => break,
                b'{' | b'[' => self.open.push(byte),
                b'}' | b']' => {
                    let ends_array = !self.open.close(byte) && byte == b']' && layout.in_array;
                    if ends_array && matches!(self.next_on_line(next), None | Some(b'\n')) {
                        break;
                    }
                }
                _ => {}
            }
            if self.open.stack.is_empty() {
                return Extent { end: next, scanned: next };
            }
            if !byte.is_ascii_whitespace() {
                previous = byte;
            }
            at = next;
        }
        cut_at(at, ambiguous_line)
    }

    /// Returns the end of the string whose content starts at `start`, or `Err` with the offset at
    /// which it is truncated.
    fn string_end(&mut self, start: usize, layout: Layout) -> Result<usize, usize> {
        // A stray quote may mean that unescaped JSON was pasted into the string. While a bracket of
        // that embedded JSON is open, no quote ends the string.
        let (mut at, mut counted_to, mut embedded_depth) = (start, start, 0);
        loop {
            at = self.find(at, |byte| matches!(byte, b'"' | b'\\' | b'\n'));
            at = match self.byte(at) {
                None => return self.end_at_escaped_quote(start, at).ok_or(at),
                Some(b'\\') => at + 1 + usize::from(self.byte(at + 1).is_some_and(|b| b != b'\n')),
                Some(b'\n') => match self.next_line(at, layout, false) {
                    (_, true) => return self.end_at_escaped_quote(start, at).ok_or(at),
                    (content, false) => content,
                },
                Some(_) => {
                    let may_end = matches!(
                        self.next_on_line(at + 1),
                        None | Some(b':' | b',' | b'}' | b']' | b'\n')
                    );
                    if !may_end || embedded_depth > 0 {
                        embedded_depth = self.source.held()[counted_to..at]
                            .iter()
                            .fold(embedded_depth, depth_after);
                        counted_to = at;
                    }
                    if may_end {
                        if embedded_depth == 0 {
                            return Ok(at + 1);
                        }
                    } else if let Some(end) = self.end_at_escaped_quote(start, at) {
                        return Ok(end);
                    } else if self.is_in_next_record(start, at, layout) {
                        return Err(at - 1);
                    }
                    at + 1
                }
            };
        }
    }

    /// Finds the end of a string such as `"C:\"`, whose closing quote was escaped by accident. Only
    /// punctuation may lie between that quote and `at`.
    fn end_at_escaped_quote(&self, start: usize, at: usize) -> Option<usize> {
        let text = &self.source.held()[start..at];
        let last = text.iter().rposition(|byte| !b"}],{ \r\n".contains(byte))?;
        let is_followed = matches!(text.get(last + 1), Some(b'}' | b']' | b','));
        (is_followed && text[..=last].ends_with(b"\\\"")).then_some(start + last + 1)
    }

    /// Whether the quote at `at` opens the first member name of a new record that follows a
    /// truncated string. In an array, this relies on the elements starting with the same name.
    fn is_in_next_record(&mut self, start: usize, at: usize, layout: Layout) -> bool {
        let Some(before) = self.source.held()[start..at].strip_suffix(b"{") else { return false };
        if before.ends_with(&[0]) || before.ends_with(&BYTE_ORDER_MARK) {
            return layout.indent.is_some();
        }
        let is_placed = layout.in_array && before.trim_ascii_end().ends_with(b",");
        let first_name =
            self.source.held().iter().take(MAX_NAME_BYTES).position(|byte| *byte == b':');
        is_placed
            && first_name
                .is_some_and(|end| (0..=end).all(|n| self.byte(n) == self.byte(at - 1 + n)))
    }

    /// Returns the offset of the first non-whitespace byte after a line break, and whether a record
    /// may start there.
    fn next_line(&mut self, line_break: usize, layout: Layout, takes_value: bool) -> (usize, bool) {
        let content = self.find(line_break, |byte| !byte.is_ascii_whitespace());
        let blank = self.source.held()[line_break..content].iter();
        let indent = blank.rev().take_while(|byte| **byte != b'\n').count();
        let opens = match self.byte(content) {
            Some(b'{') => {
                matches!(self.next_on_line(content + 1), None | Some(b'"' | b'}' | b'\n'))
            }
            Some(b'[') => matches!(self.next_on_line(content + 1), Some(b'{' | b'\n')),
            Some(0 | 0x1E) => true,
            _ => self.has_byte_order_mark(content),
        };
        let is_cut_line = self.is_on_first_line && !takes_value;
        (content, opens && layout.indent.is_some_and(|own| indent <= own || is_cut_line))
    }
}

/// The length of a string's content and its closing quote, in the usual case that it has no escape
/// and that punctuation follows it.
fn plain_string(content: &[u8]) -> Option<usize> {
    let end = memchr::memchr3(b'"', b'\\', b'\n', content)?;
    matches!(content[end..], [b'"', b':' | b',' | b'}' | b']', ..]).then_some(end + 1)
}

fn depth_after(depth: usize, byte: &u8) -> usize {
    match byte {
        b'{' | b'[' => depth + 1,
        b'}' | b']' => depth.saturating_sub(1),
        _ => depth,
    }
}

fn cut_at(at: usize, ambiguous_line: Option<usize>) -> Extent {
    Extent { end: ambiguous_line.unwrap_or(at), scanned: at }
}

/// The brackets that are open.
#[derive(Default)]
struct Brackets {
    stack: Vec<u8>,
    arrays: usize,
}

impl Brackets {
    fn clear(&mut self) {
        self.stack.clear();
        self.arrays = 0;
    }

    fn push(&mut self, bracket: u8) {
        self.stack.push(bracket);
        self.arrays += usize::from(bracket == b'[');
    }

    /// Closes the innermost open bracket of the same kind, and any nested in it. Returns false if
    /// none is open.
    fn close(&mut self, bracket: u8) -> bool {
        let (opening, count) = match bracket {
            b']' => (b'[', self.arrays),
            _ => (b'{', self.stack.len() - self.arrays),
        };
        while count > 0
            && let Some(closed) = self.stack.pop()
        {
            self.arrays -= usize::from(closed == b'[');
            if closed == opening {
                break;
            }
        }
        count > 0
    }

    fn takes_value_after(&self, previous: u8) -> bool {
        matches!((self.stack.last(), previous), (Some(b'{'), b':') | (Some(b'['), b'[' | b','))
    }
}
