//! One provider's request, as an event.

use std::borrow::Cow;

use actix_web::HttpRequest;
use aws_lc_rs::hmac;
use jiff::Timestamp;
use url::form_urlencoded;

use super::signature::{Signature, standard_header};
use crate::{
    config::{InboundSpec, Provider},
    event::{
        Refusal,
        json::{self, JsonRef, ObjectWriter},
    },
    http::{Problem, header_text},
    ingestion::{
        Format,
        intake::{Intake, MAX_PARKED_BYTES, Stop},
    },
};

/// Leaves room in a dead letter for the members around the payload, which come from headers.
const MAX_BODY_BYTES: usize = MAX_PARKED_BYTES - (256 << 10);

pub(super) struct Delivery {
    name: String,
    provider: Provider,
    keys: Vec<hmac::Key>,
    signature: Signature,
    /// The id and the topic, if the provider sends them as headers.
    id: Option<String>,
    topic: Option<String>,
}

impl Delivery {
    pub fn of(name: String, spec: &InboundSpec, request: &HttpRequest) -> Result<Self, Problem> {
        let (provider, header) = (spec.provider, |name| header_text(request, name));
        let (id, topic) = match provider {
            Provider::Github => (header("x-github-delivery"), header("x-github-event")),
            Provider::Shopify => (header("x-shopify-webhook-id"), header("x-shopify-topic")),
            Provider::Standard => (standard_header(request, "id"), None),
            Provider::Stripe | Provider::Slack => (None, None),
        };
        Ok(Self {
            name,
            provider,
            keys: spec.keys.clone(),
            signature: Signature::of(provider, request, Timestamp::now())?,
            id: id.map(Into::into),
            topic: topic.map(Into::into),
        })
    }

    fn offer(&self, intake: &mut Intake<'_>, payload: JsonRef<'_>) -> Result<(), Stop> {
        let [id, event_id, kind, action, inner, challenge] =
            payload.pick(["id", "event_id", "type", "action", "event", "challenge"]);
        let [kind, action, challenge] = [kind, action, challenge].map(|value| value?.as_str());
        let topic = self.topic.as_deref().map(Cow::from);
        let (id, topic) = match self.provider {
            Provider::Github => match action {
                Some(action) => (None, topic.map(|topic| format!("{topic}.{action}").into())),
                None => (None, topic),
            },
            Provider::Stripe => (id, kind),
            Provider::Slack => {
                if let (Some("url_verification"), Some(challenge)) = (kind.as_deref(), challenge) {
                    intake.answer_challenge(&challenge);
                    return Ok(());
                }
                (event_id, inner.and_then(|inner| inner.pick(["type"])[0]?.as_str()).or(kind))
            }
            Provider::Shopify => (None, topic),
            Provider::Standard => {
                (None, kind.filter(|kind| !kind.is_empty()).or(Some((&self.name).into())))
            }
        };

        let mut event = ObjectWriter::new();
        match &self.id {
            Some(id) => event.text("id", id),
            None => event.json("id", id.unwrap_or(JsonRef::NULL)),
        };
        if let Some(topic) = topic {
            event.text("type", &format!("{}{topic}", self.provider.type_prefix()));
        }
        event.text("source", &self.name).json("payload", payload);
        intake.offer(event.finish().view())
    }

    /// GitHub sends up to 25 MB, which is more than one message can hold.
    fn park_in_parts(&self, body: &[u8], intake: &mut Intake<'_>) -> Result<(), Stop> {
        let parts = body.chunks(MAX_BODY_BYTES);
        let (count, id) = (parts.len(), self.id.as_deref().unwrap_or("a delivery"));
        parts.zip(1..).try_for_each(|(part, number)| {
            let detail = format!(
                "is part {number} of {count} of {id} to {}, which is too large for an event",
                self.name
            );
            intake.reject(part, Refusal::too_large(detail))
        })
    }
}

impl Format for Delivery {
    const GROWTH: usize = 2;

    fn authenticate(&self, sent: &[u8]) -> Result<(), Problem> {
        self.signature.verify(&self.keys, sent)
    }

    fn read(&self, body: &[u8], intake: &mut Intake<'_>) -> Result<(), Stop> {
        // GitHub's default content type is a form, and so are Slack's interactions.
        let form =
            body.starts_with(b"payload=").then(|| form_urlencoded::parse(body).next()).flatten();
        let body = form.as_ref().map_or(body, |(_, json)| json.as_bytes());
        if body.len() > MAX_BODY_BYTES {
            return self.park_in_parts(body, intake);
        }
        match json::read(body) {
            Ok(raw) => intake.with_compact(raw, |intake, payload| self.offer(intake, payload)),
            Err(error) => intake.reject_text(body, error),
        }
    }
}
