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
    serde_json::from_str(text).map_err(|_| {
        let (at, cause) = first_error(text);
        error_at(at, cause)
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Next {
    Value,
    Name,
    Colon,
    Comma,
}

/// Finds the offset and cause of the first syntax error. serde_json reports only what it expected,
/// sometimes well past the actual mistake.
fn first_error(text: &str) -> (usize, String) {
    let (mut rest, mut next, mut previous) = (text, Next::Value, ' ');
    let mut closers = Vec::new();
    loop {
        rest = rest.trim_start_matches([' ', '\t', '\r', '\n']);
        let at = text.len() - rest.len();
        let Some(first) = rest.chars().next() else {
            let cause = if previous == ' ' { "an empty text is not JSON" } else { TRUNCATED };
            return (text.trim_end().len(), cause.into());
        };
        let (mut length, closes) = (1, closers.last() == Some(&first));
        let not_json = |what: &str| (at, format!("{what} is not JSON"));
        next = match (next, first) {
            (_, '\'') => return not_json("a string in single quotes"),
            _ if rest.starts_with("//") || rest.starts_with("/*") => return not_json("a comment"),
            _ if closes && previous == ',' => return not_json(&format!("a comma before {first}")),
            _ if closes && (next == Next::Comma || matches!(previous, '{' | '[')) => {
                closers.pop();
                Next::Comma
            }
            (Next::Value, '{' | '[') => {
                closers.push(if first == '{' { '}' } else { ']' });
                if first == '{' { Next::Name } else { Next::Value }
            }
            (Next::Value | Next::Name, '"') => {
                length = match string_length(rest) {
                    Ok(length) => length,
                    Err((offset, cause)) => return (at + offset, cause),
                };
                if next == Next::Name { Next::Colon } else { Next::Comma }
            }
            (Next::Colon, ':') => Next::Value,
            (Next::Comma, ',') if closers.last() == Some(&'}') => Next::Name,
            (Next::Comma, ',') if !closers.is_empty() => Next::Value,
            (Next::Comma, _) if closers.is_empty() => {
                return not_json(if text.trim_start().starts_with(['{', '[']) {
                    "text after the value"
                } else {
                    "plain text"
                });
            }
            (Next::Value, ',' | '}') if previous == ':' => {
                return not_json("a name without a value");
            }
            (Next::Colon, ',' | '}') => return not_json("a name without a value"),
            (_, ',' | ':' | '}' | ']') => return not_json(&format!("a {first} in this place")),
            (Next::Name, '{' | '[') => return not_json("a value without a name"),
            (Next::Name, _) => {
                return not_json(&format!("the name {} without quotes", printable(word(rest))));
            }
            (Next::Colon | Next::Comma, _) => {
                let missing = if next == Next::Colon { "colon" } else { "comma" };
                let or_quote = if previous == '"' { ", or a quote is not escaped," } else { "" };
                return (
                    at,
                    format!("a {missing} is missing{or_quote} before {}", printable(rest)),
                );
            }
            (Next::Value, _) => {
                length = word(rest).len();
                match serde_json::from_str::<&RawValue>(word(rest)) {
                    Ok(_) => Next::Comma,
                    Err(error) if error.is_eof() && length == rest.len() => {
                        return (at, TRUNCATED.into());
                    }
                    Err(_) if closers.is_empty() => {
                        return not_json(&format!("the text {}", printable(rest)));
                    }
                    Err(_) => return not_json(&printable(word(rest))),
                }
            }
        };
        (rest, previous) = (&rest[length..], first);
    }
}

fn word(text: &str) -> &str {
    text.split([',', ':', '}', ']', ' ', '\t', '\r', '\n']).next().unwrap_or_default()
}

fn printable(text: &str) -> String {
    let line = text.lines().next().unwrap_or_default();
    let visible = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    excerpt(line, 30).chars().map(visible).collect()
}

fn string_length(text: &str) -> Result<usize, (usize, String)> {
    let mut characters = text.char_indices().skip(1);
    while let Some((at, character)) = characters.next() {
        let what = match character {
            '"' => return Ok(at + 1),
            '\\' => match characters.next() {
                None => break,
                Some((_, '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't')) => continue,
                Some((_, 'u'))
                    if characters.by_ref().take(4).all(|(_, c)| c.is_ascii_hexdigit()) =>
                {
                    continue;
                }
                Some((_, 'u')) => "the escape \\u without four hex digits".into(),
                Some((_, other)) => format!("the escape \\{}", printable(&other.to_string())),
            },
            '\n' | '\r' => "a raw line break in a string".into(),
            '\t' => "a raw tab in a string".into(),
            ..' ' => format!("the raw control character U+{:04X} in a string", character as u32),
            _ => continue,
        };
        return Err((at, format!("{what} is not JSON")));
    }
    Err((text.len(), TRUNCATED.into()))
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
