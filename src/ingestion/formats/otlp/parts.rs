//! A resource, a scope and a log record, with their values already written as JSON.

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;

use super::decoder::{ALL_UNKNOWN, DecodeError, Decoder, Fields, Result, invalid};
use crate::{event::json::to_string, ingestion::intake::MAX_PARKED_BYTES};

/// Above the maximum of `limits.depth`, and low enough not to overflow the stack.
const MAX_DEPTH: usize = 100;
/// Each name covers four severity numbers, starting from 1.
const SEVERITIES: [&str; 6] = ["TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL"];

pub(super) trait Part: Default {
    const NAME: &str;
    const FIELDS: Fields;
    /// True for a resource or a scope. If one has only unknown fields, the records under it are
    /// still accepted.
    const IS_HEADER: bool = true;

    fn set(&mut self, field: &str, value: &mut impl Decoder) -> Result<()>;

    fn read(message: &mut impl Decoder) -> Result<Self> {
        let mut part = Self::default();
        match message.message(Self::FIELDS, |value, field| part.set(field, value)) {
            Err(DecodeError { field: None, cause: ALL_UNKNOWN }) if Self::IS_HEADER => Ok(part),
            outcome => outcome.map(|()| part),
        }
    }
}

#[derive(Default)]
pub(super) struct Resource {
    pub service: Option<String>,
    /// The members of an object, without its braces.
    pub attributes: String,
}

impl Part for Resource {
    const NAME: &str = "resource";
    const FIELDS: Fields = &[(1, "attributes"), (2, "droppedAttributesCount"), (3, "entityRefs")];

    fn set(&mut self, field: &str, value: &mut impl Decoder) -> Result<()> {
        if field != "attributes" {
            value.skip();
            return Ok(());
        }
        let start = self.attributes.len();
        pair(value, &mut self.attributes, 0)?;
        let name =
            self.attributes[start..].trim_start_matches(',').strip_prefix("\"service.name\":");
        let name = name.and_then(|name| serde_json::from_str(name).ok());
        self.service = self.service.take().or(name).filter(|name| !name.is_empty());
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Scope {
    pub name: String,
    pub version: String,
    pub attributes: String,
}

impl Part for Scope {
    const NAME: &str = "scope";
    const FIELDS: Fields =
        &[(1, "name"), (2, "version"), (3, "attributes"), (4, "droppedAttributesCount")];

    fn set(&mut self, field: &str, value: &mut impl Decoder) -> Result<()> {
        match field {
            "name" => self.name = value.text()?.into(),
            "version" => self.version = value.text()?.into(),
            "attributes" => pair(value, &mut self.attributes, 0)?,
            _ => value.skip(),
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Record {
    pub time: Option<Timestamp>,
    pub observed_time: Option<Timestamp>,
    pub severity_number: i128,
    pub severity_text: String,
    pub body: String,
    pub attributes: String,
    pub flags: i128,
    pub trace_id: String,
    pub span_id: String,
    pub event_name: String,
}

impl Part for Record {
    const NAME: &str = "log record";
    const IS_HEADER: bool = false;
    const FIELDS: Fields = &[
        (1, "timeUnixNano"),
        (2, "severityNumber"),
        (3, "severityText"),
        (5, "body"),
        (6, "attributes"),
        (7, "droppedAttributesCount"),
        (8, "flags"),
        (9, "traceId"),
        (10, "spanId"),
        (11, "observedTimeUnixNano"),
        (12, "eventName"),
    ];

    fn set(&mut self, field: &str, value: &mut impl Decoder) -> Result<()> {
        match field {
            "timeUnixNano" => self.time = instant(value)?,
            "observedTimeUnixNano" => self.observed_time = instant(value)?,
            "severityNumber" => self.severity_number = severity_number(value)?,
            "severityText" => self.severity_text = value.text()?.into(),
            "body" => {
                self.body.clear();
                any(value, &mut self.body, 0)?;
            }
            "attributes" => pair(value, &mut self.attributes, 0)?,
            "flags" => self.flags = value.integer()?,
            "traceId" => self.trace_id = hex::encode(value.id(16)?),
            "spanId" => self.span_id = hex::encode(value.id(8)?),
            "eventName" => self.event_name = value.text()?.into(),
            _ => value.skip(),
        }
        Ok(())
    }
}

fn instant(value: &mut impl Decoder) -> Result<Option<Timestamp>> {
    let nanos =
        u64::try_from(value.integer()?).map_err(|_| invalid("must be nanoseconds since 1970"))?;
    Ok(Timestamp::from_nanosecond(nanos.into()).ok().filter(|_| nanos != 0))
}

/// Also accepts the enum name, such as `SEVERITY_NUMBER_WARN2`, which protobuf's JSON writers emit.
fn severity_number(value: &mut impl Decoder) -> Result<i128> {
    value.integer().or_else(|not_a_number| {
        let text = value.text().unwrap_or_default();
        let name = text.strip_prefix("SEVERITY_NUMBER_").ok_or(not_a_number)?;
        let number = SEVERITIES.iter().zip((0..).step_by(4)).find_map(|(known, below)| {
            Some(below + name.strip_prefix(known)?.parse::<u8>().map_or(1, i128::from))
        });
        Ok(number.unwrap_or(0))
    })
}

fn separate(out: &mut String) {
    if !out.is_empty() && !out.ends_with(['{', '[']) {
        out.push(',');
    }
}

/// Writes a `KeyValue` as a member.
fn pair(message: &mut impl Decoder, out: &mut String, depth: usize) -> Result<()> {
    separate(out);
    let (start, mut key) = (out.len(), String::new());
    out.push_str("null");
    message.message(&[(1, "key"), (2, "value")], |value, field| {
        if field == "key" {
            key = value.text()?.into();
            return Ok(());
        }
        out.truncate(start);
        any(value, out, depth)
    })?;
    out.insert_str(start, &(to_string(&key) + ":"));
    Ok(())
}

/// Writes an `AnyValue`.
fn any(message: &mut impl Decoder, out: &mut String, depth: usize) -> Result<()> {
    const KINDS: Fields = &[
        (1, "stringValue"),
        (2, "boolValue"),
        (3, "intValue"),
        (4, "doubleValue"),
        (5, "arrayValue"),
        (6, "kvlistValue"),
        (7, "bytesValue"),
        (8, "stringValueStrindex"),
    ];
    if depth > MAX_DEPTH {
        return Err(invalid("is nested deeper than limits.depth can be"));
    }
    let start = out.len();
    message.message(KINDS, |value, kind| {
        out.truncate(start);
        match kind {
            "stringValue" => *out += &to_string(&value.text()?),
            "boolValue" => *out += &value.boolean()?.to_string(),
            "intValue" => *out += &value.integer()?.to_string(),
            "doubleValue" => *out += &double(value.double()?),
            "bytesValue" => *out += &to_string(&BASE64_STANDARD.encode(value.bytes()?)),
            "arrayValue" => {
                out.push('[');
                value.message(&[(1, "values")], |element, _| {
                    separate(out);
                    any(element, out, depth + 1)
                })?;
                out.push(']');
            }
            "kvlistValue" => {
                out.push('{');
                value.message(&[(1, "values")], |member, _| pair(member, out, depth + 1))?;
                out.push('}');
            }
            // An index into a string table has no meaning outside of profiles.
            _ => value.skip(),
        }
        Ok(())
    })?;
    if out.len() == start {
        out.push_str("null");
    }
    if out.len() > MAX_PARKED_BYTES {
        Err(invalid("is larger than limits.event_bytes can be"))
    } else {
        Ok(())
    }
}

fn double(number: f64) -> String {
    if number.is_finite() {
        to_string(&number)
    } else {
        to_string(&number.to_string().replace("inf", "Infinity"))
    }
}
