//! Any JSON objects, as loggers write them and shippers send them.

mod members;
#[cfg(test)]
mod tests;
mod times;

use jiff::{Timestamp, Unit};

use super::{Format, Intake, Stop, log_record::LogRecord};
use crate::{
    event::{
        Refusal,
        json::{self, JsonRef, ObjectWriter},
        level::{Level, Scale},
    },
    ingestion::{
        ids,
        log_fields::{Field, LogFields},
    },
};
pub use members::MemberOverrides;
use members::{Found, Members, Role, SYSLOG_PRIORITY, USUAL_TIMES};

/// An upper bound on the bytes that an event needs beyond its record, body and source.
const ENVELOPE_BYTES: usize = 256;

pub struct Logs {
    source: String,
    members: Members,
    /// The serialised member overrides. Identical bodies with different overrides must get
    /// different fingerprints.
    mapping: String,
}

impl Format for Logs {
    const GROWTH: usize = 2;

    fn read(&self, body: &[u8], intake: &mut Intake<'_>) -> Result<(), Stop> {
        intake.mark_as_batch();
        intake.each_value(body, |intake, record| self.offer(record, intake))
    }

    fn mapping(&self) -> &str {
        &self.mapping
    }
}

impl Logs {
    pub fn new(source: Option<String>, overrides: &MemberOverrides) -> Self {
        let mapping = if *overrides == MemberOverrides::default() {
            String::new()
        } else {
            json::to_string(overrides)
        };
        Self {
            source: source.unwrap_or_else(|| "logs".into()),
            members: Members::new(overrides),
            mapping,
        }
    }

    pub(in crate::ingestion) fn offer(
        &self,
        record: JsonRef<'_>,
        intake: &mut Intake<'_>,
    ) -> Result<(), Stop> {
        if let Some(refusal) = refusal(record) {
            return intake.reject(record.get().as_bytes(), refusal);
        }
        let found = self.members.find(record);
        let ((time, finest_time), (level, severity)) = (time(&found), level(&found));
        let body = found.iter().find(|(member, value)| match member.role {
            Role::BodyIfText => value.is_text(),
            role => role == Role::Body,
        });
        let body =
            body.or_else(|| found.iter().find(|(member, _)| member.role == Role::BodyIfText));

        // The payload is the record with `body` and `severity` added. If keeping the message twice
        // would exceed the size limit, it is removed from its original member.
        let size = ENVELOPE_BYTES + self.source.len() + record.get().len();
        let moved = body
            .map(|(_, body)| *body)
            .filter(|body| size + body.get().len() > intake.event_bytes());
        let (mut payload, mut attributes) = (ObjectWriter::new(), ObjectWriter::new());
        match body {
            Some((_, body)) => payload.json("body", *body),
            None => payload.text("body", ""),
        };
        match (severity, &level) {
            (Some(severity), _) => payload.json("severity", severity),
            (None, Field::Read(_, level)) => payload.text("severity", level.name()),
            (None, _) => &mut payload,
        };
        for (name, value) in record.members() {
            let taken_by = match &*name.decode() {
                "body" => body.map(|(_, body)| *body),
                "severity" => severity,
                _ => {
                    payload.copy_without(name, value, moved);
                    continue;
                }
            };
            // The record's own `body` or `severity` becomes an attribute if ours differs from it.
            if taken_by.is_none_or(|taken_by| taken_by.get() != value.get()) {
                attributes.copy_without(name, value, moved);
            }
        }

        let (payload, attributes) = (payload.finish(), attributes.finish());
        LogRecord {
            source: &self.source,
            fields: LogFields { time, level, body: body.map(|(member, _)| &*member.path) },
            finest_time,
            payload: payload.view(),
            attributes: attributes.view(),
        }
        .offer(intake)
    }
}

fn refusal(record: JsonRef<'_>) -> Option<Refusal> {
    if !record.is_object() {
        return Some(Refusal::invalid(
            "",
            format!("must be an object, not {}", record.type_name()),
        ));
    }
    let names = [
        "resourceLogs",
        "resource_logs",
        "resourceSpans",
        "resource_spans",
        "resourceMetrics",
        "resource_metrics",
    ];
    let is_otlp = record.get().contains("\"resource")
        && record.pick(names).iter().flatten().any(|list| list.get().starts_with("[{"));
    is_otlp.then(|| Refusal::invalid("", "is an OTLP document: send OTLP logs to /v1/logs"))
}

/// Returns the event's time, and the most precise time in the record.
fn time<'a>(found: &[Found<'a>]) -> (Field<'a, Timestamp>, Option<Timestamp>) {
    let (mut field, mut finest) = (Field::Missing, None);
    for (member, value) in found.iter().filter(|(member, _)| member.role == Role::Time) {
        let (path, is_read) = (&*member.path, matches!(field, Field::Read(..)));
        if is_read && !USUAL_TIMES.contains(&path) {
            continue;
        }
        let time = times::read(path, *value);
        // A float's last digits are noise, as in 1772600767.1229999.
        let is_float = !value.is_text() && value.get().contains('.');
        let rounded = time.filter(|_| is_float).and_then(|time| time.round(Unit::Microsecond).ok());
        finest = ids::finest(finest, rounded.or(time));
        match (time, &field) {
            (Some(time), _) if !is_read => field = Field::Read(path, time),
            (None, Field::Missing) => {
                field = Field::Unreadable(value.get(), times::parse_error(*value))
            }
            _ => {}
        }
    }
    (field, finest)
}

/// Returns the level, and the record's own text for it. A name takes precedence over a number.
fn level<'a>(found: &[Found<'a>]) -> (Field<'a, Level>, Option<JsonRef<'a>>) {
    let mut candidates = found.iter().filter_map(|(member, value)| match member.role {
        Role::Level(scales) => Some((&*member.path, scales, *value)),
        _ => None,
    });
    let by_name = candidates.clone().find_map(|(path, _, value)| {
        Some((Field::Read(path, Level::from_name(&value.as_str()?)?), Some(value)))
    });
    let numbered = || {
        candidates.clone().find_map(|(path, scales, value)| {
            Some((Field::Read(path, by_number(path, scales, value)?), None))
        })
    };
    by_name.or_else(numbered).unwrap_or_else(|| {
        let text = candidates.clone().map(|(.., value)| value).find(|value| value.is_text());
        let first = candidates.next().map(|(.., value)| value.get());
        (
            first.map_or(Field::Missing, |value| Field::Unreadable(value, "is not a known level")),
            text,
        )
    })
}

fn by_number(path: &str, scales: &[Scale], value: JsonRef<'_>) -> Option<Level> {
    let digits = value.get().trim_matches('"').trim();
    let number: u32 = digits.strip_suffix(".0").unwrap_or(digits).parse().ok()?;
    match path {
        SYSLOG_PRIORITY if number >= 24 * 8 => None,
        SYSLOG_PRIORITY => Level::from_number(number % 8, scales),
        _ => Level::from_number(number, scales),
    }
}
