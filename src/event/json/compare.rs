//! Equality as JSON values: member order, escapes and number notation are ignored, and numbers are
//! compared at full precision.

use std::{borrow::Cow, collections::BTreeMap};

use super::{JsonRef, Token, Tokens};

impl PartialEq for JsonRef<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get() || read(&mut self.tokens()) == read(&mut other.tokens())
    }
}

#[derive(PartialEq)]
enum Value<'a> {
    Object(BTreeMap<Cow<'a, str>, Value<'a>>),
    Array(Vec<Value<'a>>),
    Text(Cow<'a, str>),
    Number(Cow<'a, str>),
    Bool(bool),
    Null,
}

/// Reads the next value, or returns `None` at the end of the enclosing object or array.
fn read<'a>(tokens: &mut Tokens<'a>) -> Option<Value<'a>> {
    Some(match tokens.next()? {
        Token::Object => {
            let mut members = BTreeMap::new();
            while let Token::Text(name) = tokens.next()? {
                members.insert(name.decode(), read(tokens)?);
            }
            Value::Object(members)
        }
        Token::Array => Value::Array(std::iter::from_fn(|| read(tokens)).collect()),
        Token::End => return None,
        Token::Text(text) => Value::Text(text.decode()),
        Token::Number(text) => Value::Number(normalise(text).map_or(text.into(), Cow::Owned)),
        Token::Bool(value) => Value::Bool(value),
        Token::Null => Value::Null,
    })
}

/// Formats a number as its significant digits and a power of ten.
fn normalise(number: &str) -> Option<String> {
    let (sign, unsigned) = number.split_at(usize::from(number.starts_with('-')));
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = [whole, fraction].concat();
    let trimmed = digits.trim_end_matches('0');
    let shift = whole.len() as i64 - trimmed.len() as i64;
    match trimmed.trim_start_matches('0') {
        "" => Some("0".into()),
        digits => Some(format!("{sign}{digits}e{}", shift.checked_add(exponent.parse().ok()?)?)),
    }
}

#[cfg(test)]
mod tests {
    use crate::event::json::compact;

    #[test]
    fn spelling_and_member_order_do_not_matter() {
        let one = compact(r#"{"a":[1,150,0,0.05],"b":"é"}"#);
        let other = compact(r#"{"b":"\u00e9","a":[1.0,1.5E+2,-0.0,5e-2]}"#);
        assert_eq!(one.view(), other.view());
    }

    #[test]
    fn every_digit_and_position_matters() {
        for (one, other) in [
            ("18446744073709551616", "18446744073709551617"),
            ("10", "1"),
            ("-1", "1"),
            ("[1,2]", "[2,1]"),
            ("[[1],2]", "[[1,2]]"),
            (r#"{"a":null}"#, "{}"),
            (r#""1""#, "1"),
        ] {
            assert_ne!(compact(one).view(), compact(other).view());
        }
    }
}
