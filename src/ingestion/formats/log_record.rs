//! What the log shippers' formats share: records that carry no id.

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use uuid::Uuid;

use super::{Intake, Stop};
use crate::event::json::{JsonRef, ObjectWriter};

/// Part of the contract with senders: another namespace would make their retries new events.
const NAMESPACE: Uuid = uuid::uuid!("3a9c64d1-0e72-4f5b-b8c3-e12d95a7f480");

/// Recognises a request that is sent again, byte for byte.
pub(super) struct Fingerprint(Uuid);

impl Fingerprint {
    pub fn of(body: &[u8]) -> Self {
        Self(Uuid::new_v5(&NAMESPACE, digest(&SHA256, body).as_ref()))
    }
}

pub(super) struct LogRecord<'a> {
    pub source: &'a str,
    /// The first of these that is there is the event's.
    pub times: &'a [Option<Timestamp>],
    pub payload: JsonRef<'a>,
    pub attributes: JsonRef<'a>,
}

impl LogRecord<'_> {
    /// Only a time finer than a second makes a record recognisable. Without one, two equal
    /// requests may well be two events.
    pub fn offer(&self, request: &Fingerprint, intake: &mut Intake<'_>) -> Result<(), Stop> {
        let mut event = ObjectWriter::new();
        if self.times.iter().flatten().any(|time| time.subsec_nanosecond() != 0) {
            let name = format!("{}:{}", intake.index(), self.source);
            event.text("id", &Uuid::new_v5(&request.0, name.as_bytes()).to_string());
        }
        if let Some(time) = self.times.iter().flatten().next() {
            event.text("timestamp", &time.to_string());
        }
        event.text("source", self.source).text("type", "log").json("payload", self.payload);
        event.json("attributes", self.attributes);
        intake.offer_mapped(event.finish().view(), |_| {})
    }
}
