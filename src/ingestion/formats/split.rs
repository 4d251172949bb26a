//! Finds the events in a text: one object, an array, JSON lines, or objects simply in a row.

use std::fmt;

use serde::de::{self, Deserializer as _, SeqAccess};
use serde_json::{Deserializer, value::RawValue};

pub enum Piece<'a> {
    Value(&'a RawValue),
    /// A line among others that is not JSON, such as one that was cut short.
    Broken(&'a str, serde_json::Error),
}

pub struct Shape {
    /// False for one value that is not an array.
    pub is_batch: bool,
}

/// Hands over each piece in order, until `each` fails. The inner error says that the text as a
/// whole is not JSON.
pub fn values<'a, E>(
    text: &'a str,
    mut each: impl FnMut(Piece<'a>) -> Result<(), E>,
) -> Result<Result<Shape, String>, E> {
    let (mut whole, mut pieces, mut arrays) = (0, 0, false);
    let mut first_error = None;
    // All of the text is tried first. After a failure it is read a line at a time, since a line
    // that is cut short would swallow those after it.
    let (mut stretch, mut rest) = (text, "");
    loop {
        let mut stream = Deserializer::from_str(stretch).into_iter::<&RawValue>();
        let mut good_to = 0;
        let failure = loop {
            match stream.next() {
                None => break None,
                Some(Err(error)) => break Some(error),
                // `2026-01-31 text` is a line that is not JSON, though it begins as a number does.
                Some(Ok(value))
                    if !value.get().starts_with(['{', '['])
                        && is_followed(stretch, stream.byte_offset()) =>
                {
                    break Some(de::Error::custom("expected an object"));
                }
                Some(Ok(value)) if value.get().starts_with('[') => {
                    arrays = true;
                    each_element(value, |element| each(Piece::Value(element)))?;
                }
                Some(Ok(value)) => each(Piece::Value(value))?,
            }
            (whole, pieces, good_to) = (whole + 1, pieces + 1, stream.byte_offset());
        };
        match (failure, &first_error) {
            (None, _) => {}
            (Some(error), None) if whole == 0 && opens_an_array(text) => {
                return Ok(Err(error.to_string()));
            }
            (Some(error), None) => {
                (first_error, rest) = (Some(error.to_string()), &text[good_to..])
            }
            (Some(error), Some(_)) => {
                each(Piece::Broken(stretch[good_to..].trim(), error))?;
                pieces += 1;
            }
        }
        if rest.is_empty() {
            break;
        }
        (stretch, rest) = first_line(rest);
    }
    Ok(match whole {
        0 => Err(first_error.unwrap_or_else(|| "it is empty".into())),
        _ => Ok(Shape { is_batch: arrays || pieces > 1 }),
    })
}

fn is_followed(text: &str, at: usize) -> bool {
    !matches!(text[at..].trim_start_matches([' ', '\t', '\r']).chars().next(), None | Some('\n'))
}

/// A line such as `[INFO] up` does not.
pub fn opens_an_array(text: &str) -> bool {
    text.trim_start().strip_prefix('[').is_some_and(|rest| !rest.starts_with(char::is_alphanumeric))
}

/// The first line of a value that a pretty-printer may have spread over several.
#[derive(Clone, Copy)]
pub struct Opening {
    indent: usize,
}

impl Opening {
    pub fn of(line: &str) -> Option<Self> {
        line.trim_end()
            .ends_with(['{', '[', ','])
            .then(|| Self { indent: line.len() - line.trim_start().len() })
    }

    pub fn is_continued_by(self, line: &str) -> bool {
        let content = line.trim_start();
        content.is_empty()
            || content.starts_with(['}', ']', '"'])
            || line.len() - content.len() > self.indent
    }
}

/// The first line that is not blank, with those that continue it, and the rest.
fn first_line(text: &str) -> (&str, &str) {
    let mut lines = text.split_inclusive('\n');
    let mut end = 0;
    let first =
        lines.by_ref().inspect(|line| end += line.len()).find(|line| !line.trim().is_empty());
    if let Some(opening) = first.and_then(Opening::of) {
        end += lines.take_while(|line| opening.is_continued_by(line)).map(str::len).sum::<usize>();
    }
    text.split_at(end)
}

/// Walks an array without gathering it. Any other value has no elements.
pub fn each_element<'a, E>(
    array: &'a RawValue,
    mut each: impl FnMut(&'a RawValue) -> Result<(), E>,
) -> Result<(), E> {
    let mut outcome = Ok(());
    let visitor = Elements(
        |element| {
            outcome = each(element);
            outcome.is_ok()
        },
        std::marker::PhantomData,
    );
    let _ = Deserializer::from_str(array.get()).deserialize_seq(visitor);
    outcome
}

/// Visits the elements of an array for as long as its function returns true.
pub struct Elements<F, T>(pub F, pub std::marker::PhantomData<T>);

impl<'de, T: de::Deserialize<'de>, F: FnMut(T) -> bool> de::Visitor<'de> for Elements<F, T> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<(), A::Error> {
        while elements.next_element()?.is_some_and(&mut self.0) {}
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pieces(text: &str) -> Result<Vec<String>, String> {
        let mut found = Vec::new();
        let shape = values(text, |piece| {
            found.push(match piece {
                Piece::Value(value) => value.get().into(),
                Piece::Broken(text, _) => format!("!{text}"),
            });
            Ok::<_, ()>(())
        });
        shape.unwrap().map(|_| found)
    }

    #[test]
    fn a_cut_line_never_takes_its_neighbours_with_it() {
        let line = r#"{"a":[1,{"b":"c"}],"d":{"e":null}}"#;
        for (cut, indent) in (1..line.len()).flat_map(|cut| [(cut, ""), (cut, "  ")]) {
            let text = format!(
                "{indent}{{}}\r\n{indent}{}\r\n{indent}{line}\n\n{indent}{line}",
                &line[..cut]
            );
            assert_eq!(pieces(&text).unwrap(), ["{}", &format!("!{}", &line[..cut]), line, line]);
        }
    }

    #[test]
    fn a_line_of_plain_text_is_one_piece() {
        let text = "[INFO] up\n{}\n2026 was \"a\" year\n{}";
        assert_eq!(pieces(text).unwrap(), ["![INFO] up", "{}", "!2026 was \"a\" year", "{}"]);
    }

    #[test]
    fn a_broken_pretty_object_is_one_piece() {
        let broken = "{\n  \"a\": [\n    {}\n  ],\n}";
        assert_eq!(pieces(&format!("{broken}\n{{}}")).unwrap(), [&format!("!{broken}"), "{}"]);
        assert!(pieces(broken).unwrap_err().contains("line 5"));
    }

    #[test]
    fn a_broken_array_is_not_json() {
        assert!(pieces("[\n{},\n{}\n").is_err());
        assert_eq!(pieces(" \n").unwrap_err(), "it is empty");
    }
}
