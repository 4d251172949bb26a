//! Any JSON objects, as loggers write them and shippers send them.

mod members;
#[cfg(test)]
mod tests;
mod times;

use jiff::{Timestamp, Unit};

use super::{
    Format, Intake, Stop,
    log_record::{LogRecord, Part, Reading},
};
use crate::{
    event::{
        Refusal,
        json::{self, JsonRef, ObjectWriter},
        level::{Level, Scale},
    },
    ingestion::ids,
};
pub use members::Named;
use members::{Found, Holds, Members, SYSLOG_PRIORITY, USUAL_TIMES};

/// More than an event adds to its record, its body and its source.
const ENVELOPE_BYTES: usize = 256;

pub struct Logs {
    source: String,
    members: Members,
    /// Equal requests that are read differently are different requests.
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
    pub fn new(source: Option<String>, named: &Named) -> Self {
        let mapping =
            if *named == Named::default() { String::new() } else { json::to_string(named) };
        Self {
            source: source.unwrap_or_else(|| "logs".into()),
            members: Members::new(named),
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
        let body = found.iter().find(|(member, value)| match member.holds {
            Holds::BodyIfText => value.is_text(),
            holds => holds == Holds::Body,
        });
        let body =
            body.or_else(|| found.iter().find(|(member, _)| member.holds == Holds::BodyIfText));

        // The payload is the record, with `body` and `severity` added. A message that is too long
        // to be there twice is only the body.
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
            (None, Part::Read(_, level)) => payload.text("severity", level.name()),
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
            // The record's own member of that name is not lost.
            if taken_by.is_none_or(|taken_by| taken_by.get() != value.get()) {
                attributes.copy_without(name, value, moved);
            }
        }

        let (payload, attributes) = (payload.finish(), attributes.finish());
        LogRecord {
            source: &self.source,
            reading: Reading { time, level, body: body.map(|(member, _)| &*member.path) },
            finest_time,
            payload: payload.view(),
            attributes: attributes.view(),
        }
        .offer(intake)
    }
}

fn refusal(record: JsonRef<'_>) -> Option<Refusal> {
    if !record.is_object() {
        return Some(Refusal::invalid("", format!("must be an object, not {}", record.sort())));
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

/// The event's time, and the finest of the record's.
fn time<'a>(found: &[Found<'a>]) -> (Part<'a, Timestamp>, Option<Timestamp>) {
    let (mut part, mut finest) = (Part::Missing, None);
    for (member, value) in found.iter().filter(|(member, _)| member.holds == Holds::Time) {
        let (path, is_read) = (&*member.path, matches!(part, Part::Read(..)));
        if is_read && !USUAL_TIMES.contains(&path) {
            continue;
        }
        let time = times::read(path, *value);
        // A float's last digits are noise, as in 1772600767.1229999.
        let is_float = !value.is_text() && value.get().contains('.');
        let rounded = time.filter(|_| is_float).and_then(|time| time.round(Unit::Microsecond).ok());
        finest = ids::finest(finest, rounded.or(time));
        match (time, &part) {
            (Some(time), _) if !is_read => part = Part::Read(path, time),
            (None, Part::Missing) => part = Part::Unreadable(value.get(), times::fault(*value)),
            _ => {}
        }
    }
    (part, finest)
}

/// The level, and the text that the record gives for it. A name beats a number.
fn level<'a>(found: &[Found<'a>]) -> (Part<'a, Level>, Option<JsonRef<'a>>) {
    let mut candidates = found.iter().filter_map(|(member, value)| match member.holds {
        Holds::Level(scales) => Some((&*member.path, scales, *value)),
        _ => None,
    });
    let named = candidates.clone().find_map(|(path, _, value)| {
        Some((Part::Read(path, Level::named(&value.as_str()?)?), Some(value)))
    });
    let numbered = || {
        candidates.clone().find_map(|(path, scales, value)| {
            Some((Part::Read(path, by_number(path, scales, value)?), None))
        })
    };
    named.or_else(numbered).unwrap_or_else(|| {
        let text = candidates.clone().map(|(.., value)| value).find(|value| value.is_text());
        let first = candidates.next().map(|(.., value)| value.get());
        (first.map_or(Part::Missing, |value| Part::Unreadable(value, "is not a known level")), text)
    })
}

fn by_number(path: &str, scales: &[Scale], value: JsonRef<'_>) -> Option<Level> {
    let digits = value.get().trim_matches('"').trim();
    let number: u32 = digits.strip_suffix(".0").unwrap_or(digits).parse().ok()?;
    match path {
        SYSLOG_PRIORITY if number >= 24 * 8 => None,
        SYSLOG_PRIORITY => Level::numbered(number % 8, scales),
        _ => Level::numbered(number, scales),
    }
}
