//! A `Change` records that a key has started or stopped firing. Each change becomes a log event.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::outages::Millis;
use crate::{
    config::AlertSpec,
    event::{ALERT_TYPE, Classification, Draft, Entry, Seq, json::Json},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// The key is empty for the group of events that have no key.
    pub(super) key: String,
    pub is_firing: bool,
    pub(super) count: u64,
    pub at: Millis,
    /// The time at which the key began to fire. A resolution carries that same time.
    pub(super) since: Millis,
    /// The seq of the entry that took the count over its limit, or of the key's last entry before a
    /// silence.
    pub(super) cause: Seq,
}

#[derive(Serialize)]
struct Payload<'a> {
    name: &'a str,
    key: Option<&'a str>,
    state: &'static str,
    count: u64,
    since: Timestamp,
    seq: Seq,
    #[serde(skip_serializing_if = "Option::is_none")]
    description: Option<&'a str>,
}

pub(super) fn timestamp(millis: Millis) -> Timestamp {
    Timestamp::from_millisecond(millis).unwrap_or(Timestamp::MAX)
}

impl Change {
    /// Builds the event that reports this change. The event's id is derived from the alert's id and
    /// the change, so the log drops a repeated append from any node as a duplicate.
    pub fn to_draft(&self, spec: &AlertSpec, alert: Uuid) -> serde_json::Result<Draft> {
        let (state, classification) = if self.is_firing {
            ("firing", Classification::Critical)
        } else {
            ("resolved", Classification::Normal)
        };
        let key = Some(&*self.key).filter(|key| !key.is_empty());
        let (name, description) = (spec.name.as_str(), spec.settings.description.as_deref());
        let (count, since, seq) = (self.count, timestamp(self.since), self.cause);
        let payload = Payload { name, key, state, count, since, seq, description };
        let id = Uuid::new_v5(&alert, format!("{state}:{}:{}", self.cause, self.key).as_bytes());
        let mut draft = Draft::own(id, timestamp(self.at), ALERT_TYPE, &payload)?;
        let Entry { raw, processed, .. } = &mut draft.entry;
        raw.attributes = Some(Json::parse(format!(r#"{{"cause":{}}}"#, self.cause))?);
        processed.classification = classification;
        processed.tags.push(state.into());
        processed.subject = Some(key.map_or(name.into(), |key| format!("{name}/{key}").into()));
        Ok(draft)
    }
}
