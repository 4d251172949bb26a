//! Any JSON objects, as Fluent Bit and Vector send them.

use super::{
    Format, Intake, Stop, body,
    log_record::{Fingerprint, LogRecord},
};
use crate::event::{
    Refusal,
    json::{JsonRef, ObjectWriter},
    time,
};

pub(in crate::ingestion) struct PlainLogs {
    pub source: String,
}

impl Format for PlainLogs {
    const GROWTH: usize = 2;

    fn read(&self, bytes: &[u8], intake: &mut Intake<'_>) -> Result<(), Stop> {
        let request = Fingerprint::of(bytes);
        intake.mark_as_batch();
        intake
            .each_value(&body::text(bytes)?, |intake, record| self.offer(record, &request, intake))
    }
}

impl PlainLogs {
    /// The payload is the record, with `body` and `severity` added. A member of the record that
    /// those would hide moves to the event's attributes.
    fn offer(
        &self,
        record: JsonRef<'_>,
        request: &Fingerprint,
        intake: &mut Intake<'_>,
    ) -> Result<(), Stop> {
        if !record.is_object() {
            let refusal = Refusal::invalid("", format!("must be an object, not {}", record.sort()));
            return intake.reject(record.get().as_bytes(), refusal);
        }
        let [message, log, msg, own_body] = record.pick(["message", "log", "msg", "body"]);
        let [level, own_severity] = record.pick(["level", "severity"]);
        let body = message.or(log).or(msg).or(own_body);
        let severity =
            [level, own_severity].into_iter().flatten().find(|value| value.as_str().is_some());

        let (mut payload, mut attributes) = (ObjectWriter::new(), ObjectWriter::new());
        match body {
            Some(body) => payload.json("body", body),
            None => payload.text("body", ""),
        };
        severity.map(|severity| payload.json("severity", severity));
        for (name, value) in record.members() {
            let taken_by = match &*name.decode() {
                "body" => body,
                "severity" => severity,
                _ => {
                    payload.copy(name, value);
                    continue;
                }
            };
            if taken_by.is_none_or(|taken_by| taken_by.get() != value.get()) {
                attributes.copy(name, value);
            }
        }

        // A time that cannot be read stays in the payload, and the event gets its time of arrival.
        let times = record.pick(["timestamp", "date", "time"]).map(|value| match value?.as_str() {
            Some(text) => time::parse(&text),
            None => time::parse_epoch_seconds(value?.get()),
        });
        let (payload, attributes) = (payload.finish(), attributes.finish());
        let (payload, attributes) = (payload.view(), attributes.view());
        LogRecord { source: &self.source, times: &times, payload, attributes }
            .offer(request, intake)
    }
}
