//! An OTLP log record as the payload of a `log` event.

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use opentelemetry_proto::tonic::{
    common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value::Value},
    logs::v1::LogRecord as OtlpRecord,
    resource::v1::Resource,
};
use serde::{Serialize, Serializer};

use super::{Fingerprint, Intake, Stop};
use crate::{
    event::json::{self, JsonRef},
    ingestion::formats::log_record::LogRecord,
};

/// Each name stands for four severity numbers, from 1 on.
const SEVERITIES: [&str; 6] = ["trace", "debug", "info", "warn", "error", "fatal"];

/// The resource that a run of records came from.
pub(super) struct Origin {
    source: String,
    resource: Vec<KeyValue>,
}

impl Origin {
    pub fn new(resource: Resource) -> Self {
        let service = resource.attributes.iter().find(|pair| pair.key == "service.name");
        let source = match service.and_then(|pair| pair.value.as_ref()?.value.as_ref()) {
            Some(Value::StringValue(name)) if !name.is_empty() => name.clone(),
            _ => "unknown_service".into(),
        };
        Self { source, resource: resource.attributes }
    }

    pub fn offer(
        &self,
        scope: &InstrumentationScope,
        record: &OtlpRecord,
        request: &Fingerprint,
        intake: &mut Intake<'_>,
    ) -> Result<(), Stop> {
        let instant =
            |nanos: u64| Timestamp::from_nanosecond(nanos.into()).ok().filter(|_| nanos != 0);
        let by_number = usize::try_from(record.severity_number.saturating_sub(1))
            .ok()
            .and_then(|n| SEVERITIES.get(n / 4));
        let no_body = AnyValue { value: Some(Value::StringValue(String::new())) };
        let payload = Payload {
            body: Any(record.body.as_ref().filter(|body| body.value.is_some()).or(Some(&no_body))),
            severity: by_number.copied().unwrap_or(&record.severity_text),
            severity_number: Some(record.severity_number).filter(|number| *number != 0),
            severity_text: &record.severity_text,
            event_name: &record.event_name,
            observed_time: instant(record.observed_time_unix_nano),
            trace_id: hex(&record.trace_id),
            span_id: hex(&record.span_id),
            flags: Some(record.flags).filter(|flags| *flags != 0),
            attributes: Pairs(&record.attributes),
            resource: Pairs(&self.resource),
            scope: Scope {
                name: &scope.name,
                version: &scope.version,
                attributes: Pairs(&scope.attributes),
            },
        };
        let times = &[instant(record.time_unix_nano), payload.observed_time];
        let text = json::to_string(&payload);
        let payload = match serde_json::from_str(&text) {
            Ok(payload) => payload,
            Err(error) => return intake.reject(text.as_bytes(), error.into()),
        };
        intake.with_compact(payload, |intake, payload| {
            LogRecord { source: &self.source, times, payload, attributes: JsonRef::EMPTY_OBJECT }
                .offer(request, intake)
        })
    }
}

fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Payload<'a> {
    body: Any<'a>,
    #[serde(skip_serializing_if = "str::is_empty")]
    severity: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    severity_number: Option<i32>,
    #[serde(skip_serializing_if = "str::is_empty")]
    severity_text: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    event_name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    observed_time: Option<Timestamp>,
    #[serde(skip_serializing_if = "str::is_empty")]
    trace_id: String,
    #[serde(skip_serializing_if = "str::is_empty")]
    span_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    flags: Option<u32>,
    attributes: Pairs<'a>,
    resource: Pairs<'a>,
    scope: Scope<'a>,
}

#[derive(Serialize)]
struct Scope<'a> {
    name: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    version: &'a str,
    attributes: Pairs<'a>,
}

struct Pairs<'a>(&'a [KeyValue]);

impl Serialize for Pairs<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.0.iter().map(|pair| (&pair.key, Any(pair.value.as_ref()))))
    }
}

struct Any<'a>(Option<&'a AnyValue>);

impl Serialize for Any<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0.and_then(|any| any.value.as_ref()) {
            // An index into a string table has no meaning outside of profiles.
            None | Some(Value::StringValueStrindex(_)) => out.serialize_none(),
            Some(Value::StringValue(text)) => text.serialize(out),
            Some(Value::BoolValue(value)) => value.serialize(out),
            Some(Value::IntValue(number)) => number.serialize(out),
            Some(Value::DoubleValue(number)) if number.is_finite() => number.serialize(out),
            Some(Value::DoubleValue(number)) => {
                number.to_string().replace("inf", "Infinity").serialize(out)
            }
            Some(Value::ArrayValue(array)) => {
                out.collect_seq(array.values.iter().map(|any| Any(Some(any))))
            }
            Some(Value::KvlistValue(list)) => Pairs(&list.values).serialize(out),
            Some(Value::BytesValue(bytes)) => BASE64_STANDARD.encode(bytes).serialize(out),
        }
    }
}
