//! Reads an OTLP message field by field, in either encoding. Decoding it into structs instead would
//! let a message of tiny values use many times its size in memory.

use std::borrow::Cow;

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use prost::encoding::{WireType, decode_key, decode_varint};

use crate::event::json::{JsonRef, Token, Tokens};

/// The fields of one kind of message, by their numbers in protobuf and their names in JSON.
pub(super) type Fields = &'static [(u32, &'static str)];
const REPEATED: [&str; 2] = ["attributes", "values"];

/// Why a message could not be decoded.
pub(super) struct DecodeError {
    /// The innermost field that contains the error.
    pub field: Option<&'static str>,
    pub cause: &'static str,
}

pub(super) type Result<T> = std::result::Result<T, DecodeError>;

pub(super) fn invalid(cause: &'static str) -> DecodeError {
    DecodeError { field: None, cause }
}

/// OTLP requires unknown fields to be ignored, but a message with only unknown fields would then be
/// lost silently, so that is an error.
pub(super) const ALL_UNKNOWN: &str = "has none of the members that OTLP defines";

/// A cursor positioned at one value.
pub(super) trait Decoder {
    /// Visits each known field of a message, and a repeated one once for each element. `visit`
    /// must read or skip the value.
    fn message(
        &mut self,
        fields: Fields,
        visit: impl FnMut(&mut Self, &str) -> Result<()>,
    ) -> Result<()>;
    fn skip(&mut self);
    fn text(&mut self) -> Result<Cow<'_, str>>;
    fn boolean(&mut self) -> Result<bool>;
    fn integer(&mut self) -> Result<i128>;
    fn double(&mut self) -> Result<f64>;
    fn bytes(&mut self) -> Result<Cow<'_, [u8]>>;
    /// The bytes of a trace id or span id, which is expected to be `length` bytes long.
    fn id(&mut self, length: usize) -> Result<Cow<'_, [u8]>>;
}

fn within(field: &'static str) -> impl Fn(DecodeError) -> DecodeError {
    move |error| DecodeError { field: error.field.or(Some(field)), ..error }
}

#[derive(Clone, Copy)]
pub(super) enum Protobuf<'a> {
    Varint(u64),
    Fixed(u64),
    Bytes(&'a [u8]),
}

impl<'a> Protobuf<'a> {
    /// Takes the first field off a message.
    pub fn field(message: &mut &'a [u8]) -> Result<(u32, Self)> {
        let mut read = || {
            let (number, wire_type) = decode_key(message).ok()?;
            let value = match wire_type {
                WireType::Varint => Self::Varint(decode_varint(message).ok()?),
                WireType::SixtyFourBit => {
                    Self::Fixed(u64::from_le_bytes(message.split_off(..8)?.try_into().ok()?))
                }
                WireType::ThirtyTwoBit => {
                    Self::Fixed(u32::from_le_bytes(message.split_off(..4)?.try_into().ok()?).into())
                }
                WireType::LengthDelimited => {
                    let length = decode_varint(message).ok()?.try_into().ok()?;
                    Self::Bytes(message.split_off(..length)?)
                }
                WireType::StartGroup | WireType::EndGroup => return None,
            };
            Some((number, value))
        };
        read().ok_or(invalid("is cut short, or is not protobuf"))
    }

    fn delimited(self) -> Result<&'a [u8]> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            _ => Err(invalid(OTHER_SIGNAL)),
        }
    }
}

/// A span or a metric differs from a log record in the types of its fields.
const OTHER_SIGNAL: &str =
    "has the wrong type. Traces and metrics are not taken: /v1/logs is for logs only";

impl Decoder for Protobuf<'_> {
    fn message(
        &mut self,
        fields: Fields,
        mut visit: impl FnMut(&mut Self, &str) -> Result<()>,
    ) -> Result<()> {
        let mut rest = self.delimited()?;
        let mut is_understood = rest.is_empty();
        while !rest.is_empty() {
            let (number, mut value) = Self::field(&mut rest)?;
            if let Some((_, name)) = fields.iter().find(|(known, _)| *known == number) {
                is_understood = true;
                visit(&mut value, name).map_err(within(name))?;
            }
        }
        if is_understood { Ok(()) } else { Err(invalid(ALL_UNKNOWN)) }
    }

    fn skip(&mut self) {}

    fn text(&mut self) -> Result<Cow<'_, str>> {
        str::from_utf8(self.delimited()?).map(Into::into).map_err(|_| invalid("is not valid UTF-8"))
    }

    fn boolean(&mut self) -> Result<bool> {
        Ok(self.integer()? != 0)
    }

    fn integer(&mut self) -> Result<i128> {
        match *self {
            Self::Varint(bits) => Ok(bits.cast_signed().into()),
            Self::Fixed(bits) => Ok(bits.into()),
            Self::Bytes(_) => Err(invalid(OTHER_SIGNAL)),
        }
    }

    fn double(&mut self) -> Result<f64> {
        match *self {
            Self::Fixed(bits) => Ok(f64::from_bits(bits)),
            _ => Err(invalid(OTHER_SIGNAL)),
        }
    }

    fn bytes(&mut self) -> Result<Cow<'_, [u8]>> {
        self.delimited().map(Into::into)
    }

    fn id(&mut self, _: usize) -> Result<Cow<'_, [u8]>> {
        self.bytes()
    }
}

/// Accepts both OTLP's JSON encoding and protobuf's standard JSON mapping.
pub(super) struct Json<'a> {
    current: Token<'a>,
    tokens: Tokens<'a>,
}

impl<'a> Json<'a> {
    pub fn new(json: JsonRef<'a>) -> Self {
        let mut tokens = json.tokens();
        Self { current: tokens.next().unwrap_or(Token::Null), tokens }
    }

    /// False at the end of an object or an array.
    fn advance(&mut self) -> bool {
        self.current = self.tokens.next().unwrap_or(Token::End);
        !matches!(self.current, Token::End)
    }

    /// A number may be in quotes.
    fn numeral(&self) -> Option<Cow<'a, str>> {
        match self.current {
            Token::Number(number) => Some(number.into()),
            Token::Text(text) => Some(text.decode()),
            _ => None,
        }
    }
}

/// Whether a member is this field, as `timeUnixNano` or as `time_unix_nano`.
pub(super) fn is_field(member: &[u8], field: &str) -> bool {
    let letters = member.iter().filter(|byte| **byte != b'_').map(u8::to_ascii_lowercase);
    letters.eq(field.bytes().map(|byte| byte.to_ascii_lowercase()))
}

impl Decoder for Json<'_> {
    fn message(
        &mut self,
        fields: Fields,
        mut visit: impl FnMut(&mut Self, &str) -> Result<()>,
    ) -> Result<()> {
        match self.current {
            Token::Null => return Ok(()),
            Token::Object => {}
            _ => return Err(invalid("must be an object")),
        }
        let (mut has_known, mut has_unknown) = (false, false);
        while self.advance()
            && let Token::Text(member) = self.current
        {
            let member = member.decode();
            let field = fields.iter().find(|(_, field)| is_field(member.as_bytes(), field));
            has_known |= field.is_some();
            self.advance();
            match (field.map(|(_, name)| *name), self.current) {
                (_, Token::Null) => {}
                (None, _) => {
                    has_unknown = true;
                    self.skip();
                }
                (Some(name), Token::Array) if REPEATED.contains(&name) => {
                    while self.advance() {
                        visit(self, name).map_err(within(name))?;
                    }
                }
                (Some(name), _) if REPEATED.contains(&name) => {
                    Err(within(name)(invalid("must be an array")))?
                }
                (Some(name), _) => visit(self, name).map_err(within(name))?,
            }
        }
        if has_unknown && !has_known { Err(invalid(ALL_UNKNOWN)) } else { Ok(()) }
    }

    fn skip(&mut self) {
        let mut depth = usize::from(matches!(self.current, Token::Object | Token::Array));
        while depth > 0 {
            if self.advance() {
                depth += usize::from(matches!(self.current, Token::Object | Token::Array));
            } else {
                depth -= 1;
            }
        }
    }

    fn text(&mut self) -> Result<Cow<'_, str>> {
        match self.current {
            Token::Text(text) => Ok(text.decode()),
            _ => Err(invalid("must be a string")),
        }
    }

    fn boolean(&mut self) -> Result<bool> {
        match self.current {
            Token::Bool(value) => Ok(value),
            _ => Err(invalid("must be true or false")),
        }
    }

    fn integer(&mut self) -> Result<i128> {
        let number = self.numeral().unwrap_or_default();
        let as_double = || number.parse().ok().filter(|n: &f64| n.fract() == 0.0 && n.abs() < 2e19);
        let integer = number.parse().ok().or_else(|| Some(as_double()? as i128));
        integer.ok_or(invalid("must be a whole number"))
    }

    fn double(&mut self) -> Result<f64> {
        self.numeral().and_then(|number| number.parse().ok()).ok_or(invalid("must be a number"))
    }

    fn bytes(&mut self) -> Result<Cow<'_, [u8]>> {
        let padding =
            GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
        let standard = self.text()?.replace('-', "+").replace('_', "/");
        let decoded = GeneralPurpose::new(&alphabet::STANDARD, padding).decode(standard);
        decoded.map(Into::into).map_err(|_| invalid("must be base64"))
    }

    fn id(&mut self, length: usize) -> Result<Cow<'_, [u8]>> {
        let text = self.text()?.into_owned();
        let digits =
            text.strip_prefix("0x").filter(|rest| rest.len() == 2 * length).unwrap_or(&text);
        match hex::decode(digits) {
            Ok(id) => Ok(id.into()),
            Err(_) => self
                .bytes()
                .ok()
                .filter(|id| id.len() == length)
                .ok_or(invalid("must be hex or base64")),
        }
    }
}
