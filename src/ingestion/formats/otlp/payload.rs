//! An OTLP log record as a `log` event.

use super::{
    Intake, Stop,
    parts::{Record, Resource, Scope},
};
use crate::{
    event::{
        json::{self, JsonRef, to_string},
        level::{Level, scale::OPEN_TELEMETRY},
    },
    ingestion::{
        formats::log_record::LogRecord,
        ids::finest,
        log_fields::{Field, LogFields},
    },
};

pub(super) fn offer(
    resource: &Resource,
    scope: &Scope,
    record: &Record,
    intake: &mut Intake<'_>,
) -> Result<(), Stop> {
    let number = u32::try_from(record.severity_number).ok();
    let by_number = number.and_then(|number| Level::from_number(number, &[OPEN_TELEMETRY]));
    let level = match by_number.or_else(|| Level::from_name(&record.severity_text)) {
        Some(level) => Field::Read("its severity", level),
        None if record.severity_text.is_empty() => Field::Missing,
        None => Field::Unreadable(&record.severity_text, "is not a known level"),
    };
    let time = record.time.or(record.observed_time);
    let time = time.map_or(Field::Missing, |time| Field::Read("its time", time));

    let payload = write(
        resource,
        scope,
        record,
        by_number.map_or(&record.severity_text, |level| level.name()),
    );
    let raw = match json::read(payload.as_bytes()) {
        Ok(raw) => raw,
        Err(error) => return intake.reject_text(payload.as_bytes(), error),
    };
    intake.with_compact(raw, |intake, payload| {
        LogRecord {
            source: resource.service.as_deref().unwrap_or("unknown_service"),
            fields: LogFields { time, level, body: Some("its body") },
            finest_time: finest(record.time, record.observed_time),
            payload,
            attributes: JsonRef::EMPTY_OBJECT,
        }
        .offer(intake)
    })
}

fn write(resource: &Resource, scope: &Scope, record: &Record, severity: &str) -> String {
    let text = |text: &str| (!text.is_empty()).then(|| to_string(text));
    let number = |number: i128| (number != 0).then(|| number.to_string());
    let where_set = |members: &[(&str, Option<String>)]| -> String {
        let set =
            members.iter().filter_map(|(name, value)| Some([",\"", name, "\":", value.as_ref()?]));
        set.flatten().collect()
    };
    let details = where_set(&[
        ("severity", text(severity)),
        ("severityNumber", number(record.severity_number)),
        ("severityText", text(&record.severity_text)),
        ("eventName", text(&record.event_name)),
        ("observedTime", record.observed_time.as_ref().map(to_string)),
        ("traceId", text(&record.trace_id)),
        ("spanId", text(&record.span_id)),
        ("flags", number(record.flags)),
    ]);
    let body = if matches!(&*record.body, "" | "null") { "\"\"" } else { &record.body };
    let (name, version) = (to_string(&scope.name), where_set(&[("version", text(&scope.version))]));
    let scope = format!(r#"{{"name":{name}{version},"attributes":{{{}}}}}"#, scope.attributes);
    format!(
        r#"{{"body":{body}{details},"attributes":{{{}}},"resource":{{{}}},"scope":{scope}}}"#,
        record.attributes, resource.attributes
    )
}
