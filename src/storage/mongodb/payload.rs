//! Converts JSON objects to BSON and back without building a tree. Extended JSON such as
//! `{"$date": …}` is treated as plain JSON.

use std::borrow::Cow;

use mongodb::bson::{RawArrayBuf, RawBson, RawBsonRef, RawDocument, RawDocumentBuf, raw::CStr};

use super::values::damaged;
use crate::{
    event::json::{self, JsonRef, Text, Token, Tokens},
    storage::Result,
};

/// An empty document with room to grow.
pub(super) fn with_capacity(bytes: usize) -> RawDocumentBuf {
    let mut empty = Vec::with_capacity(bytes);
    empty.extend_from_slice(&[5, 0, 0, 0, 0]);
    RawDocumentBuf::from_bytes(empty).unwrap_or_default()
}

/// The closest BSON document, and whether [`to_json`] reproduces the exact text from it.
pub(super) fn to_bson(object: JsonRef<'_>) -> (RawDocumentBuf, bool) {
    let mut converter = Converter { tokens: object.tokens(), exact: true };
    converter.tokens.next();
    (converter.document(with_capacity(object.get().len() + 64)), converter.exact)
}

struct Converter<'a> {
    tokens: Tokens<'a>,
    exact: bool,
}

impl<'a> Converter<'a> {
    fn document(&mut self, mut document: RawDocumentBuf) -> RawDocumentBuf {
        while let Some(Token::Text(name)) = self.tokens.next() {
            let mut name = self.text(name);
            if name.contains('\0') {
                (name, self.exact) = (name.replace('\0', "\u{fffd}").into(), false);
            }
            self.value(|value| {
                if let Ok(name) = <&CStr>::try_from(&*name) {
                    document.append(name, value);
                }
            });
        }
        document
    }

    /// Passes the next value to `put`, or returns false at the end of the enclosing array or
    /// object.
    fn value(&mut self, mut put: impl FnMut(RawBsonRef<'_>)) -> bool {
        match self.tokens.next() {
            None | Some(Token::End) => return false,
            Some(Token::Object) => put(RawBsonRef::Document(&self.document(RawDocumentBuf::new()))),
            Some(Token::Array) => put(RawBson::Array(self.array()).as_raw_bson_ref()),
            Some(Token::Text(text)) => put(RawBsonRef::String(&self.text(text))),
            Some(Token::Number(number)) => put(self.number(number)),
            Some(Token::Bool(value)) => put(RawBsonRef::Boolean(value)),
            Some(Token::Null) => put(RawBsonRef::Null),
        }
        true
    }

    fn array(&mut self) -> RawArrayBuf {
        let mut array = RawArrayBuf::new();
        while self.value(|value| array.push(value)) {}
        array
    }

    fn text(&mut self, text: Text<'a>) -> Cow<'a, str> {
        let decoded = text.decode();
        if let Cow::Owned(unescaped) = &decoded {
            self.exact &= json::to_string(unescaped) == text.quoted();
        }
        decoded
    }

    fn number(&mut self, text: &str) -> RawBsonRef<'static> {
        if let Ok(integer) = text.parse::<i64>() {
            self.exact &= text != "-0";
            return i32::try_from(integer).map_or(RawBsonRef::Int64(integer), RawBsonRef::Int32);
        }
        // The formatting of exponents depends on the library, so such a number keeps its text.
        let nearest = text.parse().unwrap_or(f64::NAN);
        self.exact &= !text.contains('e') && json::to_string(&nearest) == text;
        RawBsonRef::Double(nearest)
    }
}

pub(super) fn to_json(document: &RawDocument) -> Result<String> {
    let mut text = Vec::with_capacity(document.as_bytes().len() + 16);
    write(&mut text, RawBsonRef::Document(document))?;
    String::from_utf8(text).map_err(damaged)
}

fn write(out: &mut Vec<u8>, value: RawBsonRef<'_>) -> Result<()> {
    match value {
        RawBsonRef::Document(document) => {
            out.push(b'{');
            for (index, member) in document.iter().enumerate() {
                let (name, value) = member?;
                out.extend((index > 0).then_some(b','));
                serde_json::to_writer(&mut *out, name.as_str())?;
                out.push(b':');
                write(out, value)?;
            }
            out.push(b'}');
        }
        RawBsonRef::Array(array) => {
            out.push(b'[');
            for (index, value) in array.into_iter().enumerate() {
                out.extend((index > 0).then_some(b','));
                write(out, value?)?;
            }
            out.push(b']');
        }
        RawBsonRef::String(text) => serde_json::to_writer(out, text)?,
        RawBsonRef::Int32(number) => serde_json::to_writer(out, &number)?,
        RawBsonRef::Int64(number) => serde_json::to_writer(out, &number)?,
        RawBsonRef::Double(number) => serde_json::to_writer(out, &number)?,
        RawBsonRef::Boolean(value) => serde_json::to_writer(out, &value)?,
        RawBsonRef::Null => out.extend_from_slice(b"null"),
        other => return Err(damaged(format!("a payload holds a {:?}", other.element_type()))),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_json_needs_no_text_beside_it() {
        let text = r#"{"a.b":[1,-2.5,9007199254740993,{}],"$date":{"":null},"s":"é\n","t":1.0}"#;
        let (document, exact) = to_bson(json::compact(text).view());
        assert!(exact);
        assert_eq!(to_json(&document).unwrap(), text);
    }

    #[test]
    fn what_bson_would_respell_is_noticed() {
        for value in
            ["18446744073709551615", "-0", "1.50", "1e2", "1E999", r#""\u00e9""#, r#"{"\u0000":1}"#]
        {
            assert!(!to_bson(json::compact(&format!(r#"{{"v":{value}}}"#)).view()).1, "{value}");
        }
    }
}
