//! Walks an export request, decoding one record at a time. An unreadable record or document is
//! rejected on its own, without affecting the others.

use super::{
    Intake, Stop,
    decoder::{self, DecodeError, Protobuf, is_field},
    parts::{Part, Record, Resource, Scope},
    payload,
};
use crate::{
    event::{
        Refusal, excerpt,
        json::{Compact, SyntaxError},
    },
    ingestion::split::{Piece, Splitter},
};

/// One of the three messages that enclose a record. Each field is given by its number in protobuf
/// and its name in JSON.
pub(super) struct Level {
    /// The resource or the scope.
    header: Option<(u32, &'static str)>,
    /// The messages of the next level.
    list: (u32, &'static str),
}

const REQUEST: Level = Level { header: None, list: (1, "resourceLogs") };
const BY_RESOURCE: Level = Level { header: Some((1, "resource")), list: (2, "scopeLogs") };
const BY_SCOPE: Level = Level { header: Some((1, "scope")), list: (2, "logRecords") };
const SCHEMA_URL: (u32, &str) = (3, "schemaUrl");
const OTHER_SIGNALS: [&str; 3] = ["resourceSpans", "resourceMetrics", "resourceProfiles"];

pub(super) enum ReadError {
    Syntax(SyntaxError),
    Other(Refusal),
}

fn not_otlp(what: &str, cause: impl std::fmt::Display) -> ReadError {
    ReadError::Other(Refusal::invalid("", format!("is not an OTLP {what}: {cause}")))
}

fn not_a_request(cause: impl std::fmt::Display) -> ReadError {
    not_otlp("logs request", cause)
}

fn not_a<T: Part>(DecodeError { field, cause }: DecodeError) -> ReadError {
    not_otlp(T::NAME, format_args!("{} {cause}", field.unwrap_or("it")))
}

pub(super) fn records<E: Encoding>(
    request: E::Message<'_>,
    intake: &mut Intake<'_>,
) -> Result<(), Stop> {
    descend::<E, Resource>(request, &REQUEST, intake, |_, by_resource, intake| {
        descend::<E, Resource>(by_resource, &BY_RESOURCE, intake, |resource, by_scope, intake| {
            descend::<E, Scope>(by_scope, &BY_SCOPE, intake, |scope, encoded, intake| {
                match E::decode::<Record>(encoded) {
                    Ok(record) => payload::offer(resource, scope, &record, intake),
                    Err(error) => reject::<E>(encoded, error, intake),
                }
            })
        })
    })
}

/// Visits the messages of the next level, each with this level's header.
fn descend<E: Encoding, H: Part>(
    message: E::Message<'_>,
    level: &Level,
    intake: &mut Intake<'_>,
    mut visit: impl FnMut(&H, E::Message<'_>, &mut Intake<'_>) -> Result<(), Stop>,
) -> Result<(), Stop> {
    let opened = E::open(message, level).and_then(|(header, list)| {
        Ok((header.map(E::decode::<H>).transpose()?.unwrap_or_default(), list))
    });
    let (header, list) = match opened {
        Ok(opened) => opened,
        Err(error) => return reject::<E>(message, error, intake),
    };
    list.map_or(Ok(()), |list| {
        E::each(list, level, &mut |inner| {
            intake.line = E::line(inner);
            visit(&header, inner, intake)
        })
    })
}

fn reject<E: Encoding>(
    message: E::Message<'_>,
    error: ReadError,
    intake: &mut Intake<'_>,
) -> Result<(), Stop> {
    match error {
        ReadError::Syntax(error) => intake.reject_text(E::bytes(message), error),
        ReadError::Other(refusal) => intake.reject(E::bytes(message), refusal),
    }
}

/// A message's header, and the value that contains its list.
type Opened<M> = (Option<M>, Option<M>);

pub(super) trait Encoding: 'static {
    type Message<'a>: Copy;

    /// Finds a message's header and list. Fails if the message is malformed, or has other content
    /// in place of the next level's list.
    fn open<'a>(
        message: Self::Message<'a>,
        level: &Level,
    ) -> Result<Opened<Self::Message<'a>>, ReadError>;

    fn each(
        list: Self::Message<'_>,
        level: &Level,
        visit: &mut dyn FnMut(Self::Message<'_>) -> Result<(), Stop>,
    ) -> Result<(), Stop>;

    fn decode<T: Part>(message: Self::Message<'_>) -> Result<T, ReadError>;

    fn bytes<'a>(message: Self::Message<'a>) -> &'a [u8];

    fn line(message: Self::Message<'_>) -> Option<usize>;
}

pub(super) struct InProtobuf;

impl Encoding for InProtobuf {
    type Message<'a> = &'a [u8];

    fn open<'a>(
        message: Self::Message<'a>,
        level: &Level,
    ) -> Result<Opened<Self::Message<'a>>, ReadError> {
        let (mut rest, mut header, mut list, mut unknown) = (message, None, None, None);
        while !rest.is_empty() {
            let field = Protobuf::field(&mut rest);
            match field.map_err(|error| not_a_request(format_args!("it {}", error.cause)))? {
                (number, Protobuf::Bytes(_)) if number == level.list.0 => list = Some(message),
                (number, Protobuf::Bytes(bytes))
                    if level.header.is_some_and(|(n, _)| n == number) =>
                {
                    header = Some(bytes);
                }
                (number, _) if number == SCHEMA_URL.0 && level.header.is_some() => {}
                (number, _) => unknown = Some(number),
            }
        }
        match (list, unknown) {
            (None, Some(number)) => {
                Err(not_a_request(format_args!("it has field {number}, and no {}", level.list.1)))
            }
            _ => Ok((header, list)),
        }
    }

    fn each(
        mut list: &[u8],
        level: &Level,
        visit: &mut dyn FnMut(Self::Message<'_>) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        while let Ok(field) = Protobuf::field(&mut list) {
            match field {
                (number, Protobuf::Bytes(message)) if number == level.list.0 => visit(message)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn decode<T: Part>(message: &[u8]) -> Result<T, ReadError> {
        T::read(&mut Protobuf::Bytes(message)).map_err(not_a::<T>)
    }

    fn bytes<'a>(message: Self::Message<'a>) -> &'a [u8] {
        message
    }

    fn line(_: &[u8]) -> Option<usize> {
        None
    }
}

pub(super) struct InJson;

impl Encoding for InJson {
    type Message<'a> = Piece<'a>;

    fn open<'a>(
        message: Self::Message<'a>,
        level: &Level,
    ) -> Result<Opened<Self::Message<'a>>, ReadError> {
        let (mut header, mut list, mut unknown, mut error) = (None, None, None, None);
        let is_well_formed = message.each_member(|name, value| {
            let name = name.bytes.get(1..name.bytes.len() - 1).unwrap_or_default();
            if matches!(value.bytes, b"null" | b"[]") || is_field(name, SCHEMA_URL.1) {
            } else if is_field(name, level.list.1) {
                if list.replace(value).is_some() || !value.bytes.starts_with(b"[") {
                    error = Some(format!("{} must be one array", level.list.1));
                }
            } else if level.header.is_some_and(|(_, field)| is_field(name, field)) {
                header = Some(value);
            } else if OTHER_SIGNALS.iter().any(|field| is_field(name, field)) {
                error =
                    Some("traces and metrics are not taken, and /v1/logs is for logs only".into());
            } else {
                unknown.get_or_insert(name);
            }
        });
        if !is_well_formed {
            return Err(message
                .json()
                .map_or_else(ReadError::Syntax, |_| not_a_request("it must be an object")));
        }
        match (error, list, unknown.map(String::from_utf8_lossy)) {
            (Some(error), ..) => Err(not_a_request(error)),
            (_, None, Some(name)) => Err(not_a_request(format_args!(
                "it has {:?}, and no {}. Send other log records to /logs, and events to /events",
                excerpt(&name, 40),
                level.list.1
            ))),
            _ => Ok((header, list)),
        }
    }

    fn each(
        list: Piece<'_>,
        _: &Level,
        visit: &mut dyn FnMut(Self::Message<'_>) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        let mut elements = Splitter::new(list.bytes, list.line);
        while let Some(element) = elements.next_piece() {
            visit(element)?;
        }
        Ok(())
    }

    fn decode<T: Part>(message: Piece<'_>) -> Result<T, ReadError> {
        let raw = message.json().map_err(ReadError::Syntax)?;
        let json = Compact::new(raw, usize::MAX).map_err(|error| ReadError::Other(error.into()))?;
        T::read(&mut decoder::Json::new(json.view())).map_err(not_a::<T>)
    }

    fn bytes<'a>(message: Self::Message<'a>) -> &'a [u8] {
        message.bytes
    }

    fn line(message: Piece<'_>) -> Option<usize> {
        Some(message.line)
    }
}
