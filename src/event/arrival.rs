//! When an event came in, and from whom.

use std::sync::{Arc, LazyLock};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{FilterSpec, json, time};

/// Part of the contract with senders: if this changes, retried events are stored as new ones.
const FILTER_NAMESPACE: Uuid = uuid::uuid!("8d41f7b2-6c05-4e93-a7d8-30b95e1c4f6a");

#[derive(Clone, Debug, PartialEq)]
pub struct Arrival {
    pub at: Timestamp,
    pub traceparent: Option<Arc<str>>,
    pub sender: Arc<Sender>,
}

impl Arrival {
    /// A malformed `traceparent` is ignored, as W3C Trace Context asks.
    pub fn new(at: Timestamp, traceparent: Option<&str>) -> Self {
        let well_formed = |text: &&str| {
            text.split('-').map(str::len).eq([2, 32, 16, 2])
                && text.bytes().all(|byte| matches!(byte, b'-' | b'0'..=b'9' | b'a'..=b'f'))
        };
        let traceparent = traceparent.filter(well_formed).map(Arc::from);
        Self { at, traceparent, sender: Sender::anonymous() }
    }

    pub fn now(traceparent: Option<&str>) -> Self {
        Self::new(time::now(), traceparent)
    }

    pub fn sent_by(self, sender: Option<Arc<Sender>>) -> Self {
        Self { sender: sender.unwrap_or(self.sender), ..self }
    }
}

/// It travels with an event through the queue and the dead letters.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Sender {
    /// The name of its key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<Arc<str>>,
    /// The filter of a restricted key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<FilterSpec>,
    /// A webhook provider, which may change the body of a redelivery.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_inbound: bool,
}

impl Sender {
    pub fn anonymous() -> Arc<Self> {
        static ANONYMOUS: LazyLock<Arc<Sender>> = LazyLock::new(Arc::default);
        ANONYMOUS.clone()
    }

    /// `None` if there is nothing to say about it.
    pub fn if_known(&self) -> Option<&Self> {
        (*self != Self::default()).then_some(self)
    }

    /// The source of an event that names none.
    pub fn default_source(&self) -> &str {
        self.key.as_deref().unwrap_or("http")
    }

    /// Takes an id that was derived from `source`. A restricted key that is free to name any source
    /// could take that source's ids before it does, so its ids are derived from its filter too.
    pub fn claim(&self, source: &str, id: Uuid) -> Uuid {
        match &self.filter {
            Some(filter) if filter.source.is_none() && source != self.default_source() => {
                let name = [json::to_string(filter).as_bytes(), id.as_bytes()].concat();
                Uuid::new_v5(&FILTER_NAMESPACE, &name)
            }
            _ => id,
        }
    }
}
