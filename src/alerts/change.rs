//! A key's change of state, and the event that tells of it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::outages::Millis;
use crate::event::{
    ALERT_TYPE, Classification, Draft, Entry, Event, Processed, Seq,
    json::{self, Json},
    time,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// Empty for the events that have none.
    pub(super) key: String,
    pub is_firing: bool,
    pub(super) count: u64,
    pub at: Millis,
    /// When the firing began, also once it is resolved.
    pub(super) since: Millis,
    /// The entry that set the firing off, or the last before a silence.
    pub(super) cause: Seq,
}

#[derive(Serialize)]
struct Payload<'a> {
    name: &'a str,
    key: Option<&'a str>,
    state: &'static str,
    count: u64,
    since: Timestamp,
}

pub(super) fn timestamp(millis: Millis) -> Timestamp {
    Timestamp::from_millisecond(millis).unwrap_or(Timestamp::MAX)
}

impl Change {
    /// Whoever works the change out, and however often, its event has the same id.
    pub fn to_draft(&self, name: &str, alert: Uuid) -> serde_json::Result<Draft> {
        let (state, classification) = if self.is_firing {
            ("firing", Classification::Critical)
        } else {
            ("resolved", Classification::Normal)
        };
        let key = Some(&*self.key).filter(|key| !key.is_empty());
        let payload = Payload { name, key, state, count: self.count, since: timestamp(self.since) };
        let event = Event {
            id: Uuid::new_v5(&alert, format!("{state}:{}:{}", self.cause, self.key).as_bytes()),
            timestamp: timestamp(self.at),
            source: "throughline".into(),
            type_name: ALERT_TYPE.into(),
            payload: Json::parse(json::to_string(&payload))?,
            attributes: None,
        };
        let processed = Processed {
            received_at: time::now(),
            enriched_at: time::now(),
            classification,
            tags: vec![ALERT_TYPE.into(), state.into()],
            subject: Some(key.map_or(name.into(), |key| format!("{name}/{key}"))),
            traceparent: None,
            sent_by: None,
        };
        Ok(Draft {
            entry: Entry::new(0, event, processed),
            dated_by_sender: true,
            is_inbound: false,
        })
    }
}
