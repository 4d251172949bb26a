//! The message that subscribers receive for an entry.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::{
    Classification, Entry, Label, Seq,
    json::{self, Compact, Json, JsonRef},
};

/// Above any depth that the limits let into the log.
const MAX_DEPTH: usize = 120;

#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Fact<'a> {
    log: Uuid,
    #[schema(value_type = u64)]
    seq: Seq,
    /// The record's kind, or the event's type.
    kind: Cow<'a, str>,
    id: String,
    #[schema(value_type = String, format = DateTime)]
    occurred_at: Timestamp,
    /// The event's payload, or the record's value: null is a tombstone.
    #[schema(value_type = Value)]
    payload: Cow<'a, Json>,
    #[schema(required)]
    subject: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    classification: Option<Classification>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<String>>)]
    tags: Option<&'a [Label]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    attributes: Option<Cow<'a, Json>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    traceparent: Option<&'a str>,
}

impl<'a> Fact<'a> {
    pub fn new(log: Uuid, entry: &'a Entry) -> Self {
        let (raw, processed) = (&entry.raw, &entry.processed);
        let event = Self {
            log,
            seq: entry.seq(),
            kind: Cow::Borrowed(&raw.type_name),
            id: raw.id.into(),
            occurred_at: raw.timestamp,
            payload: Cow::Borrowed(&raw.payload),
            subject: processed.subject.as_deref(),
            source: Some(&raw.source),
            classification: Some(processed.classification),
            tags: Some(&processed.tags),
            attributes: Some(match &raw.attributes {
                Some(attributes) => Cow::Borrowed(attributes),
                None => Cow::Owned(JsonRef::EMPTY_OBJECT.to_owned()),
            }),
            traceparent: processed.traceparent.as_deref(),
        };
        let Some(change) = entry.record_change() else { return event };
        Self {
            kind: change.key.kind.into(),
            id: change.key.id,
            payload: Cow::Owned(change.value.unwrap_or(JsonRef::NULL).to_owned()),
            source: None,
            classification: None,
            tags: None,
            attributes: None,
            ..event
        }
    }

    pub fn routing_key_of(entry: &Entry) -> String {
        match entry.record_change() {
            Some(change) => Self::record_routing_key(&change.key.kind),
            None => {
                ["event", entry.processed.classification.as_str(), &entry.raw.type_name].join(".")
            }
        }
    }

    pub fn record_routing_key(kind: &str) -> String {
        format!("{kind}.changed")
    }

    pub fn to_json(&self) -> String {
        json::to_string_with_capacity(320 + self.payload.view().get().len(), self)
    }
}

/// The members of a fact that every handler needs.
#[derive(Clone, Debug, Deserialize)]
pub struct FactHeader {
    pub log: Uuid,
    pub seq: Seq,
    pub kind: String,
    pub id: String,
    pub subject: Option<String>,
    pub classification: Option<Classification>,
    pub traceparent: Option<String>,
}

impl FactHeader {
    /// Reads a message's body, and also returns it as compact JSON. The error quotes nothing of the
    /// body, since it is kept where an erasure would not find it.
    pub fn parse(body: &[u8]) -> Result<(Self, Json), String> {
        let json =
            serde_json::from_slice(body).ok().and_then(|raw| Compact::new(raw, MAX_DEPTH).ok());
        let json = json.ok_or("it is not a fact: it is not valid JSON")?;
        let header = serde_json::from_str(json.view().get()).map_err(
            |_| "it is not a fact: its log, seq, kind or id is missing, or a member is wrong",
        )?;
        Ok((header, json.view().to_owned()))
    }
}
