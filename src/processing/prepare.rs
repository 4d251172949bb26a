//! Turns a delivery into classified events. No I/O.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use jiff::Timestamp;
use uuid::Uuid;

use super::Worker;
use crate::{
    broker::{Delivery, Message, Properties, topology::WORK_QUEUE},
    event::{Arrival, Draft, Entry, Refusal, excerpt, json, pack, time},
    features::dead_letters::{Parking, Reason},
    runtime::metrics::Stage,
};

pub(super) struct Prepared {
    pub delivery: Delivery,
    pub drafts: Vec<Draft>,
    /// One for each draft.
    pub originals: Vec<Original>,
    /// Dead-letter messages for the events that can never be stored.
    pub parked: Vec<Message>,
}

impl Prepared {
    pub fn are_senders_waiting(&self) -> bool {
        self.delivery.confirmation.is_some()
    }
}

/// An event as it was received, in case it has to be retried or parked on its own.
pub(super) struct Original {
    pub id: Option<Uuid>,
    pub text: Bytes,
    pub arrival: Arrival,
}

impl Original {
    pub fn properties(&self) -> Properties {
        Properties { message_id: self.id.map(String::from), ..Properties::json() }
            .with(Properties::EVENT_ID, self.id)
            .with_arrival(&self.arrival)
    }

    pub fn park(&self, parking: &Parking, delivery: &Delivery) -> Message {
        self.span(delivery).in_scope(|| parking.log(None));
        parking.message(WORK_QUEUE, self.properties(), self.text.clone())
    }

    /// Ties a log line to this event, and to the delivery that it came in.
    pub fn span(&self, delivery: &Delivery) -> tracing::Span {
        let (id, traceparent) = (self.id.map(String::from), self.arrival.traceparent.as_deref());
        delivery.span(WORK_QUEUE).in_scope(|| tracing::error_span!("event", id, traceparent))
    }
}

impl Worker {
    pub(super) fn prepare(&self, mut delivery: Delivery) -> Prepared {
        let mut parsed = std::mem::take(&mut delivery.drafts).into_iter();
        let (properties, body, now) = (&delivery.properties, &delivery.body, time::now());
        let arrival = Properties::arrival(&properties.headers);
        let events = match properties.content_type.as_deref() {
            Some(pack::CONTENT_TYPE) => pack::read(body, arrival).collect(),
            _ => {
                let id = properties.header(Properties::EVENT_ID).and_then(|id| id.parse().ok());
                vec![pack::Line { text: body, arrival, fallback_id: id }]
            }
        };
        if let Some(first) = events.first() {
            self.metrics.since(Stage::Queue, first.arrival.at);
        }

        let attempts = properties.retry_count + 1;
        let (mut drafts, mut originals) =
            (Vec::with_capacity(events.len()), Vec::with_capacity(events.len()));
        let mut parked = Vec::new();
        for pack::Line { text, arrival, fallback_id } in events {
            let mut original = Original { id: fallback_id, text: body.slice_ref(text), arrival };
            let draft = parsed.next();
            let classify = || {
                let mut draft = draft.map_or_else(|| self.parse(&original, now), Ok)?;
                draft.entry.processed.enriched_at = now;
                self.apply_rules(&mut draft.entry, &delivery);
                Ok::<_, Refusal>(draft)
            };
            // A panic must fail only this event, not block the queue forever.
            let parking = match catch_unwind(AssertUnwindSafe(classify)) {
                Ok(Ok(draft)) => {
                    original.id = Some(draft.entry.raw.id);
                    drafts.push(draft);
                    originals.push(original);
                    continue;
                }
                Ok(Err(refusal)) => {
                    Parking { reason: Reason::Invalid, error: refusal.to_string(), attempts }
                }
                Err(panic) => Parking {
                    reason: Reason::Defect,
                    error: Parking::describe_panic(&*panic),
                    attempts,
                },
            };
            parked.push(original.park(&parking, &delivery));
        }
        Prepared { delivery, drafts, originals, parked }
    }

    /// For an event that came without its draft. It is validated again, since it may come from a
    /// replay or from another program.
    fn parse(&self, original: &Original, now: Timestamp) -> Result<Draft, Refusal> {
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&original.text);
        if malformed {
            return Err(Refusal::invalid("", "is not valid text"));
        }
        let json = self.catalog.compact(json::read(text.as_bytes())?)?;
        let sender = &original.arrival.sender;
        let submission = self.catalog.validate(json.view(), sender)?;
        // An event comes with an id beside it only if it was parked or retried. One that ingestion
        // rejected has not been held to its key's filter yet.
        let unchecked = original.id.zip(sender.filter.as_ref());
        let id =
            unchecked.map(|(id, _)| id).or(submission.id).or(original.id).ok_or_else(|| {
                Refusal::invalid(
                    "/id",
                    "is required over AMQP, where a message can be delivered twice",
                )
            })?;
        let draft = submission.into_draft(id, &original.arrival, now);
        if let Some((_, filter)) = unchecked
            && !filter.compile_stored().is_ok_and(|filter| filter.matches(&draft.entry))
        {
            return Err(Refusal::invalid("", "is outside the filter of the key that sent it"));
        }
        Ok(draft)
    }

    fn apply_rules(&self, entry: &mut Entry, delivery: &Delivery) {
        let id = entry.raw.id;
        self.classifier.apply(entry, |rule, cause| {
            if self.metrics.rule_failed(rule) == 0 {
                let _delivery = delivery.span(WORK_QUEUE).entered();
                let cause = &*excerpt(&cause, 300);
                tracing::warn!(rule, %id, cause, "a rule failed on an event; further failures are only counted");
            }
        });
    }
}
