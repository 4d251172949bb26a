//! JSON that is carried as text, so that every digit and escape comes back as it was sent.

mod compare;
mod syntax;
mod tokens;

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub use syntax::{SyntaxError, read};
pub use tokens::{Text, Token, Tokens};

/// Why well-formed JSON is rejected.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CompactError {
    #[error("is nested deeper than {0} levels")]
    TooDeep(usize),
    #[error("holds half a surrogate pair (\\u{0:04x}), which is not text")]
    LoneSurrogate(u16),
}

/// Well-formed JSON with no whitespace between tokens and no lone surrogates in its strings.
#[derive(Debug)]
pub struct Compact<'a>(Cow<'a, str>);

impl<'a> Compact<'a> {
    pub fn new(raw: &'a RawValue, max_depth: usize) -> Result<Self, CompactError> {
        Self::from_well_formed(raw.get(), max_depth)
    }

    fn from_well_formed(text: &'a str, max_depth: usize) -> Result<Self, CompactError> {
        let bytes = text.as_bytes();
        let mut output = String::new();
        let (mut at, mut copied_to, mut depth) = (0, 0, 0_usize);
        while let Some(byte) = bytes.get(at) {
            match byte {
                b'"' => {
                    let (end, escaped) = tokens::string_end(bytes, at);
                    if escaped {
                        check_surrogates(&text[at..end])?;
                    }
                    at = end;
                    continue;
                }
                b'{' | b'[' if depth == max_depth => return Err(CompactError::TooDeep(max_depth)),
                b'{' | b'[' => depth += 1,
                b'}' | b']' => depth -= 1,
                b' ' | b'\t' | b'\n' | b'\r' => {
                    output.push_str(&text[copied_to..at]);
                    copied_to = at + 1;
                }
                _ => {}
            }
            at += 1;
        }
        Ok(Self(match copied_to {
            0 => Cow::Borrowed(text),
            _ => Cow::Owned(output + &text[copied_to..]),
        }))
    }

    pub fn view(&self) -> JsonRef<'_> {
        JsonRef(&self.0)
    }
}

fn check_surrogates(string: &str) -> Result<(), CompactError> {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let mut rest = string;
    while let Some(at) = rest.find('\\') {
        rest = &rest[at..];
        let length = match unit(rest) {
            Some(0xD800..=0xDBFF) if matches!(unit(&rest[6..]), Some(0xDC00..=0xDFFF)) => 12,
            Some(half @ 0xD800..=0xDFFF) => return Err(CompactError::LoneSurrogate(half)),
            _ => 2,
        };
        rest = &rest[length..];
    }
    Ok(())
}

/// A borrowed value within [`Compact`] JSON.
#[derive(Clone, Copy, Debug)]
pub struct JsonRef<'a>(&'a str);

impl<'a> JsonRef<'a> {
    pub const NULL: JsonRef<'static> = JsonRef("null");
    pub const EMPTY_OBJECT: JsonRef<'static> = JsonRef("{}");

    pub fn get(self) -> &'a str {
        self.0
    }

    pub fn tokens(self) -> Tokens<'a> {
        Tokens::new(self.0)
    }

    pub fn check_depth(self, max_depth: usize) -> Result<(), CompactError> {
        match memchr::memchr2_iter(b'{', b'[', self.0.as_bytes()).nth(max_depth) {
            Some(_) => Compact::from_well_formed(self.0, max_depth).map(drop),
            None => Ok(()),
        }
    }

    /// Whether `part` points into this value's text: it is this value, or is nested in it.
    fn contains(self, part: JsonRef<'_>) -> bool {
        self.0.as_bytes().as_ptr_range().contains(&part.0.as_ptr())
    }

    pub fn is_null(self) -> bool {
        self.0 == "null"
    }

    pub fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    pub fn is_text(self) -> bool {
        self.0.starts_with('"')
    }

    pub fn as_str(self) -> Option<Cow<'a, str>> {
        match self.tokens().next()? {
            Token::Text(text) => Some(text.decode()),
            _ => None,
        }
    }

    pub fn as_f64(self) -> Option<f64> {
        self.0.parse().ok()
    }

    /// The members of an object, in the order written. Empty for any other value.
    pub fn members(self) -> impl Iterator<Item = (Text<'a>, JsonRef<'a>)> {
        let mut tokens = Tokens::new(self.0.strip_prefix('{').unwrap_or_default());
        std::iter::from_fn(move || match tokens.next()? {
            Token::Text(name) => Some((name, JsonRef(tokens.value()))),
            _ => None,
        })
    }

    /// Looks up the named members in one pass. Null counts as absent, and if a name is repeated,
    /// the last value wins.
    pub fn pick<const N: usize>(self, names: [&str; N]) -> [Option<JsonRef<'a>>; N] {
        let mut found = [None; N];
        for (name, value) in self.members() {
            let name = name.decode();
            if let Some(index) = names.iter().position(|wanted| *wanted == name) {
                found[index] = (!value.is_null()).then_some(value);
            }
        }
        found
    }

    /// Visits every string and number at any depth, but not the names of members.
    pub fn each_scalar(self, mut visit: impl FnMut(&str)) {
        let mut tokens = self.tokens();
        while let Some(token) = tokens.next() {
            match token {
                Token::Text(text) if !tokens.is_after_name() => visit(&text.decode()),
                Token::Number(number) => visit(number),
                _ => {}
            }
        }
    }

    /// For error messages.
    pub fn type_name(self) -> &'static str {
        match self.0.as_bytes().first() {
            Some(b'{') => "an object",
            Some(b'[') => "an array",
            Some(b'"') => "a string",
            Some(b't' | b'f') => "a boolean",
            Some(b'n') => "null",
            _ => "a number",
        }
    }

    pub fn to_owned(self) -> Json {
        Json(self.0.into())
    }
}

/// An owned JSON value, kept as the text that its sender wrote.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Box<RawValue>")]
pub struct Json(Box<str>);

impl Json {
    /// For text that was [`Compact`] when it was stored.
    pub fn parse(text: String) -> serde_json::Result<Self> {
        RawValue::from_string(text).map(Self::from)
    }

    pub fn view(&self) -> JsonRef<'_> {
        JsonRef(&self.0)
    }
}

impl From<Box<RawValue>> for Json {
    fn from(raw: Box<RawValue>) -> Self {
        Self(raw.into())
    }
}

impl Serialize for Json {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let raw: &RawValue = serde_json::from_str(&self.0).map_err(serde::ser::Error::custom)?;
        raw.serialize(serializer)
    }
}

/// Writes a compact object, member by member.
pub struct ObjectWriter(String);

impl ObjectWriter {
    pub fn new() -> Self {
        Self(String::with_capacity(256) + "{")
    }

    /// Adds a member, keeping its name exactly as it was written in the source JSON.
    pub fn copy(&mut self, name: Text<'_>, value: JsonRef<'_>) -> &mut Self {
        self.next_member().extend([name.quoted(), ":", value.0]);
        self
    }

    /// Like [`Self::copy`], but omits the member whose value is `omitted`, at any depth. `omitted`
    /// is matched by address, so it must borrow from the same JSON text.
    pub fn copy_without(
        &mut self,
        name: Text<'_>,
        value: JsonRef<'_>,
        omitted: Option<JsonRef<'_>>,
    ) {
        match omitted.filter(|omitted| value.contains(*omitted)) {
            None => _ = self.copy(name, value),
            Some(omitted) if omitted.0.len() == value.0.len() => {}
            Some(_) => {
                let mut rest = Self::new();
                value.members().for_each(|(name, value)| rest.copy_without(name, value, omitted));
                self.copy(name, rest.finish().view());
            }
        }
    }

    pub fn json(&mut self, name: &str, value: JsonRef<'_>) -> &mut Self {
        self.open_member(name).push_str(value.0);
        self
    }

    pub fn text(&mut self, name: &str, value: &str) -> &mut Self {
        push_string(self.open_member(name), value);
        self
    }

    fn open_member(&mut self, name: &str) -> &mut String {
        push_string(self.next_member(), name);
        self.0.push(':');
        &mut self.0
    }

    /// Writes the comma that a further member needs.
    fn next_member(&mut self) -> &mut String {
        if self.0.len() > 1 {
            self.0.push(',');
        }
        &mut self.0
    }

    pub fn finish(mut self) -> Compact<'static> {
        self.0.push('}');
        Compact(Cow::Owned(self.0))
    }
}

impl Default for ObjectWriter {
    fn default() -> Self {
        Self::new()
    }
}

/// Appends `text` as a JSON string.
pub(super) fn push_string(json: &mut String, text: &str) {
    if text.bytes().all(|byte| byte >= b' ' && byte != b'"' && byte != b'\\') {
        json.push('"');
        json.push_str(text);
        json.push('"');
    } else {
        json.push_str(&to_string(text));
    }
}

/// Serialises one of our own types, none of which has a map with keys other than strings.
pub fn to_string<T: Serialize + ?Sized>(value: &T) -> String {
    to_string_with_capacity(128, value)
}

#[expect(clippy::expect_used, reason = "writing plain data to memory cannot fail")]
pub(super) fn to_string_with_capacity<T: Serialize + ?Sized>(capacity: usize, value: &T) -> String {
    let mut bytes = Vec::with_capacity(capacity);
    serde_json::to_writer(&mut bytes, value).expect("plain data");
    String::from_utf8(bytes).expect("JSON is UTF-8")
}

#[cfg(test)]
pub(crate) fn compact(text: &str) -> Compact<'_> {
    Compact::new(serde_json::from_str(text).unwrap(), 64).unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compact_error(text: &str, depth: usize) -> Option<CompactError> {
        Compact::new(serde_json::from_str(text).unwrap(), depth).err()
    }

    #[test]
    fn whitespace_goes_and_strings_stay() {
        let json = compact("{ \"a b\" : [ 1.50 ,\r\n\t\" \\\" \\\\\" ] }");
        assert_eq!(json.view().get(), r#"{"a b":[1.50," \" \\"]}"#);
    }

    #[test]
    fn a_string_ends_at_its_quote_wherever_that_and_its_escapes_lie() {
        for (before, after) in (0..70).flat_map(|before| (0..20).map(move |after| (before, after)))
        {
            for escape in ["", "\\\"", "\\\\"] {
                let string = format!("\"{}{escape}{}\"", "#".repeat(before), "é".repeat(after));
                let followed = format!("{string},\"and some more\"");
                for text in [&string, &followed] {
                    assert_eq!(
                        tokens::string_end(text.as_bytes(), 0),
                        (string.len(), !escape.is_empty())
                    );
                }
            }
        }
    }

    #[test]
    fn depth_counts_brackets_outside_strings() {
        assert_eq!(compact_error(r#"[[["[[["]],[]]"#, 3), None);
        assert_eq!(compact_error("[[[{}]]]", 3), Some(CompactError::TooDeep(3)));
    }

    #[test]
    fn only_whole_surrogate_pairs_are_text() {
        assert_eq!(compact_error(r#""\ud83d\ude00 \\ud83d \u00e9""#, 1), None);
        for (text, half) in [(r#""\ud83d""#, 0xD83D), (r#"{"\ude00\ud83d":1}"#, 0xDE00)] {
            assert_eq!(compact_error(text, 1), Some(CompactError::LoneSurrogate(half)));
        }
    }

    #[test]
    fn members_are_picked_by_their_decoded_names() {
        let json = compact(r#"{"x":{"a":0},"\u0061":[1,{"b":"}"}],"b":2,"b":null}"#);
        let picked = json.view().pick(["a", "b"]).map(|value| value.map(JsonRef::get));
        assert_eq!(picked, [Some(r#"[1,{"b":"}"}]"#), None]);
    }
}
