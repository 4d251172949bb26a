//! A change to a record, and its representation as a log entry.

use utoipa::IntoParams;
use uuid::Uuid;

use super::{
    Arrival, Classification, Entry, Event, Processed, RECORD_TYPE,
    json::{JsonRef, ObjectWriter},
    time,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct RecordKey {
    /// A kind that the configuration declares
    pub kind: String,
    /// Any text of up to 512 bytes, with no control characters
    pub id: String,
}

impl RecordKey {
    pub const SOURCE: &str = "records";

    pub fn subject(kind: &str, id: &str) -> String {
        format!("{kind}/{id}")
    }
}

/// The content of a `record` entry.
#[derive(Debug)]
pub struct RecordChange<'a> {
    pub key: RecordKey,
    /// `None` is a tombstone.
    pub value: Option<JsonRef<'a>>,
}

impl RecordChange<'_> {
    pub fn to_entry(&self, arrival: &Arrival) -> Entry {
        let RecordKey { kind, id } = &self.key;
        let mut payload = ObjectWriter::new();
        payload.text("kind", kind).text("id", id);
        payload.json("value", self.value.unwrap_or(JsonRef::NULL));
        let event = Event {
            id: Uuid::now_v7(),
            timestamp: arrival.at,
            source: RecordKey::SOURCE.into(),
            type_name: RECORD_TYPE.into(),
            payload: payload.finish().view().to_owned(),
            attributes: None,
        };
        let processed = Processed {
            received_at: arrival.at,
            enriched_at: time::now(),
            classification: Classification::Normal,
            tags: vec![RECORD_TYPE.into(), kind.into()],
            subject: Some(RecordKey::subject(kind, id).into()),
            traceparent: arrival.traceparent.clone(),
            sent_by: arrival.sender.key.clone(),
            ..Processed::default()
        };
        Entry::new(0, event, processed)
    }
}

impl Entry {
    pub fn record_change(&self) -> Option<RecordChange<'_>> {
        if self.raw.type_name != RECORD_TYPE {
            return None;
        }
        let [kind, id, value] = self.raw.payload.view().pick(["kind", "id", "value"]);
        let key = RecordKey { kind: kind?.as_str()?.into(), id: id?.as_str()?.into() };
        Some(RecordChange { key, value })
    }
}
