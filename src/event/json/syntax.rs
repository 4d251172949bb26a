//! Explains why a text is not JSON, in terms that its author will recognise.

use serde_json::value::RawValue;

use crate::event::excerpt;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}, line {line}")]
pub struct SyntaxError {
    pub cause: String,
    pub line: usize,
}

const TRUNCATED: &str = "a value that is cut short is not JSON";

/// Reads one value.
pub fn read(bytes: &[u8]) -> Result<&RawValue, SyntaxError> {
    let error_at = |at: usize, cause| SyntaxError {
        cause,
        line: 1 + memchr::memchr_iter(b'\n', &bytes[..at]).count(),
    };
    let text = str::from_utf8(bytes).map_err(|error| {
        let at = error.valid_up_to();
        match error.error_len() {
            None if matches!(bytes.first(), Some(b'{' | b'[')) => error_at(at, TRUNCATED.into()),
            _ => error_at(at, format!("the byte 0x{:02X} is not valid UTF-8", bytes[at])),
        }
    })?;
    serde_json::from_str(text).map_err(|error| {
        let (at, cause) = explain(text, &error);
        error_at(at, cause)
    })
}

/// Returns the offset and the cause of the mistake at which serde_json stopped. serde_json says
/// only what it expected, so the cause is worked out from the text around that position.
fn explain(text: &str, error: &serde_json::Error) -> (usize, String) {
    if error.is_eof() {
        let cause = if text.trim().is_empty() { "an empty text is not JSON" } else { TRUNCATED };
        return (text.trim_end().len(), cause.into());
    }
    let line_start: usize = text.split_inclusive('\n').take(error.line() - 1).map(str::len).sum();
    let at = text.floor_char_boundary((line_start + error.column()).saturating_sub(1));
    // serde_json has no public type for the kinds of error, so its messages tell them apart.
    let message = error.to_string();
    if message.starts_with("control character") {
        let at = text[at..].find(|c| c < ' ').map_or(at, |offset| at + offset);
        let what = match text.as_bytes().get(at).copied().unwrap_or_default() {
            b'\n' | b'\r' => "a raw line break".into(),
            b'\t' => "a raw tab".into(),
            other => format!("the raw control character U+{other:04X}"),
        };
        return (at, format!("{what} in a string is not JSON"));
    }
    if message.starts_with("invalid escape") {
        let at = text[..at].rfind('\\').unwrap_or(at);
        let what = match text[at..].chars().nth(1).unwrap_or_default() {
            'u' => "u without four hex digits".into(),
            other => printable(&other.to_string()),
        };
        return (at, format!("the escape \\{what} is not JSON"));
    }
    explain_token(text, at, &message)
}

/// Explains a mistake that lies outside any string.
fn explain_token(text: &str, stopped_at: usize, message: &str) -> (usize, String) {
    // serde_json may have stopped in the middle of a word, such as `nan`, or just after it.
    let is_bad_word =
        message.starts_with("expected ident") || message.starts_with("invalid number");
    let at = if is_bad_word || text[stopped_at..].starts_with(is_in_word) {
        text[..stopped_at].trim_end_matches(is_in_word).len()
    } else {
        stopped_at
    };
    let (rest, previous) = (&text[at..], text[..at].trim_end().chars().next_back());
    let word = rest.split(|c| c != '"' && !is_in_word(c)).next().unwrap_or_default();
    let first = rest.chars().next().unwrap_or_default();
    let wants_value = at < stopped_at || is_bad_word || message.starts_with("expected value");
    let wants_name = message.starts_with("key must be a string");
    let wants_colon = message.starts_with("expected `:`");
    let is_after_the_value = message.starts_with("trailing characters");

    let what = match (previous, first) {
        (_, '\'') => "a string in single quotes".into(),
        _ if rest.starts_with("//") || rest.starts_with("/*") => "a comment".into(),
        (None, _) if is_in_word(first) => format!("the text {}", printable(rest)),
        _ if is_after_the_value && text.trim_start().starts_with(['{', '[']) => {
            "text after the value".into()
        }
        _ if is_after_the_value => "plain text".into(),
        (Some(','), '}' | ']') => format!("a comma before {first}"),
        (_, ',' | '}') if wants_colon || previous == Some(':') => "a name without a value".into(),
        (_, ',' | ':' | '}' | ']') => format!("a {first} in this place"),
        (_, '{' | '[') if wants_name => "a value without a name".into(),
        _ if wants_name => format!("the name {} without quotes", printable(word)),
        _ if wants_value => printable(word),
        _ => {
            let missing = if wants_colon { "colon" } else { "comma" };
            let or_quote = if previous == Some('"') { ", or a quote is not escaped," } else { "" };
            return (at, format!("a {missing} is missing{or_quote} before {}", printable(rest)));
        }
    };
    (at, format!("{what} is not JSON"))
}

fn is_in_word(character: char) -> bool {
    !",:{}[]\" \t\r\n".contains(character)
}

fn printable(text: &str) -> String {
    let line = text.lines().next().unwrap_or_default();
    let visible = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    excerpt(line, 30).chars().map(visible).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_syntax_error_is_reported_with_its_line() {
        let cases: [(&[u8], &str); 20] = [
            (b"{\n\"a\": 1,\n\"b\": NaN\n}", "NaN is not JSON, line 3"),
            (br#"{"a":nan}"#, "nan is not JSON, line 1"),
            (br#"{"a":[-Infinity]}"#, "-Infinity is not JSON, line 1"),
            (br#"{"a":007}"#, "007 is not JSON, line 1"),
            (b"{\"a\":\xc2\xa01}", "\\u{a0}1 is not JSON, line 1"),
            (b"{'a': 1}", "a string in single quotes is not JSON, line 1"),
            (b"{a: 1}", "the name a without quotes is not JSON, line 1"),
            (b"{\n// why\n}", "a comment is not JSON, line 2"),
            (br#"{"a":[1,]}"#, "a comma before ] is not JSON, line 1"),
            (br#"{"a":}"#, "a name without a value is not JSON, line 1"),
            (b"{\"a\":1\n\"b\":2}", "a comma is missing before \"b\":2}, line 2"),
            (
                br#"{"a":"5" disk"}"#,
                "a comma is missing, or a quote is not escaped, before disk\"}, line 1",
            ),
            (br#"{"a":"C:\Users"}"#, "the escape \\U is not JSON, line 1"),
            (b"{\"a\":\"b\nc\"}", "a raw line break in a string is not JSON, line 1"),
            (
                b"{\"a\":\"\x1b[0m\"}",
                "the raw control character U+001B in a string is not JSON, line 1",
            ),
            (b"{\n\"a\":\"caf\xe9\"}", "the byte 0xE9 is not valid UTF-8, line 2"),
            (b"{\"a\":\"caf\xc3", "a value that is cut short is not JSON, line 1"),
            (b"{\"a\":\n[tr", "a value that is cut short is not JSON, line 2"),
            (b"Starting up", "the text Starting up is not JSON, line 1"),
            (b"{} {}", "text after the value is not JSON, line 1"),
        ];
        for (text, message) in cases {
            assert_eq!(read(text).unwrap_err().to_string(), message);
        }
    }
}
