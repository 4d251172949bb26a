//! Posts a fact or a batch to a webhook, signed as Standard Webhooks describes.

use std::{
    borrow::Cow,
    sync::Arc,
    time::{Duration, SystemTime},
};

use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use reqwest::{Client, RequestBuilder, Response, header};
use tokio::time::timeout;
use xxhash_rust::xxh3::Xxh3;

use super::{
    Clients,
    fact::{Outgoing, json_array},
    progress::{Blame, Failure},
    quotes::short_quote,
};
use crate::{config::WebhookSpec, event::json::Json, runtime::outage::root_cause};

const MAX_RETRY_AFTER: Duration = Duration::from_hours(1);
/// Up to this much of a response body is read, because a connection can be reused only after the
/// body has been read to its end.
const MAX_DRAINED_BYTES: usize = 16 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Webhook<'a> {
    pub spec: &'a WebhookSpec,
    pub clients: &'a Clients,
    pub is_from_file: bool,
    /// Each key comes with the time at which it stops signing.
    pub signing_keys: Vec<(Vec<u8>, Timestamp)>,
}

/// How a request ended.
pub(super) struct Reply {
    pub status: Option<u16>,
    pub failure: Option<Failure>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Connection {
    /// The request may use an idle connection.
    Any,
    /// A receiver may have dropped all idle connections unnoticed, so a retry uses none of them.
    New,
}

impl Webhook<'_> {
    pub async fn post(&self, facts: &[Arc<Outgoing>], connection: Connection) -> Reply {
        let response = match self.send(facts, connection).await {
            Ok(response) => response,
            Err(failure) => return Reply { status: None, failure: Some(failure) },
        };
        let (status, mut failure) = (Some(response.status().as_u16()), failure_of(&response));
        // A body of unknown length may never end, so a success does not wait for one.
        if failure.is_some() || response.content_length().is_some() {
            let quote = start_of_body(response).await;
            failure = failure.map(|failure| Failure { quote, ..failure });
        }
        Reply { status, failure }
    }

    pub async fn send(
        &self,
        facts: &[Arc<Outgoing>],
        connection: Connection,
    ) -> Result<Response, Failure> {
        let clients = self.clients.client_for(&self.spec.url, self.is_from_file).await;
        let clients = clients.map_err(|error| self.unreachable(&error))?;
        // A request that the receiver may have counted is not repeated ahead of its `rate`.
        let may_repeat = |error: &reqwest::Error| {
            !error.is_connect() && !error.is_timeout() && self.spec.spacing.is_none()
        };
        let sent = match connection {
            Connection::New => self.request(&clients.fresh, facts)?.send().await,
            Connection::Any => match self.request(&clients.pooled, facts)?.send().await {
                Err(error) if may_repeat(&error) => {
                    self.request(&clients.fresh, facts)?.send().await
                }
                sent => sent,
            },
        };
        sent.map_err(|error| self.unreachable(&error.without_url()))
    }

    fn request(&self, client: &Client, facts: &[Arc<Outgoing>]) -> Result<RequestBuilder, Failure> {
        let (body, id, now) = (self.body(facts)?, self.id(facts), Timestamp::now());
        let mut request = client
            .post(self.spec.url.clone())
            .timeout(self.spec.timeout)
            .header(header::CONTENT_TYPE, "application/json")
            .header("webhook-id", &id)
            .header("webhook-timestamp", now.as_second());
        let keys = self.signing_keys.iter().filter(|(_, until)| now < *until);
        let signatures: Vec<_> =
            keys.map(|(key, _)| signature(key, &id, now.as_second(), &body)).collect();
        if !signatures.is_empty() {
            request = request.header("webhook-signature", signatures.join(" "));
        }
        if let [only] = facts
            && let Some(Ok(traceparent)) =
                only.traceparent.as_deref().map(header::HeaderValue::from_str)
        {
            request = request.header("traceparent", traceparent);
        }
        Ok(request.headers(self.spec.headers.clone()).body(body))
    }

    fn body(&self, facts: &[Arc<Outgoing>]) -> Result<String, Failure> {
        let mut bodies = Vec::with_capacity(facts.len());
        for fact in facts {
            let Some(expression) = &self.spec.body else {
                bodies.push(Cow::Borrowed(fact.json.as_str()));
                continue;
            };
            let json = Json::parse(fact.json.clone()).map_err(|error| error.to_string());
            let rendered = json.and_then(|json| expression.render(json.view()));
            let invalid = |cause| {
                Failure::new(Blame::Invalid, format!("its body expression failed ({cause})"))
            };
            bodies.push(rendered.map_err(invalid)?.into());
        }
        if self.spec.batch > 1 {
            return Ok(json_array(&bodies));
        }
        let (body, content_type) = (bodies.concat(), self.spec.headers.get(header::CONTENT_TYPE));
        let is_json = |name: &str| name.to_ascii_lowercase().contains("json");
        if content_type.is_none_or(|name| name.to_str().is_ok_and(is_json)) {
            return Ok(body);
        }
        // A string is sent as its bare text.
        Ok(serde_json::from_str(&body).unwrap_or(body))
    }

    /// Returns the `webhook-id`, which is the same for every attempt at the same facts and differs
    /// for any other facts.
    fn id(&self, facts: &[Arc<Outgoing>]) -> String {
        let Some(first) = facts.first() else { return String::new() };
        if facts.len() == 1 {
            return format!("{}_{}", first.log, first.seq);
        }
        let mut seqs = Xxh3::new();
        for fact in facts {
            seqs.update(&fact.seq.to_le_bytes());
            // After a restore, the same seqs may stand for other facts.
            if fact.log != first.log {
                seqs.update(fact.log.as_bytes());
            }
        }
        format!("{}_{}_{:016x}", first.log, first.seq, seqs.digest())
    }

    /// Reports only the root cause, with the host name removed, because the URL is a secret.
    fn unreachable(&self, error: &dyn std::error::Error) -> Failure {
        let cause =
            root_cause(error).replace(self.spec.url.host_str().unwrap_or("<host>"), "<host>");
        Failure::new(Blame::Receiver, format!("the receiver is unreachable: {cause}"))
    }
}

/// Returns `None` if the receiver has taken the request.
pub(super) fn failure_of(response: &Response) -> Option<Failure> {
    let blame = match response.status().as_u16() {
        200..300 => return None,
        400 | 413 | 415 | 422 => Blame::Fact,
        408 | 410 | 429 | 502..=504 | 520..=530 => Blame::Receiver,
        _ => Blame::Unclear,
    };
    let failure = Failure::new(blame, format!("the receiver answered {}", response.status()));
    Some(Failure { retry_after: retry_after(response), ..failure })
}

/// Reads the body, or as much as comes soon, and returns its start as text.
pub(super) async fn start_of_body(mut response: Response) -> Option<String> {
    let mut body = Vec::new();
    let read = async {
        while body.len() < MAX_DRAINED_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend_from_slice(&chunk[..chunk.len().min(MAX_DRAINED_BYTES)]);
        }
    };
    let _ = timeout(BODY_TIMEOUT, read).await;
    short_quote(&String::from_utf8_lossy(&body))
}

fn signature(key: &[u8], id: &str, timestamp: i64, body: &str) -> String {
    let mut signing = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, key));
    signing.update(format!("{id}.{timestamp}.").as_bytes());
    signing.update(body.as_bytes());
    let tag = signing.sign();
    format!("v1,{}", BASE64_STANDARD.encode(tag))
}

fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    let wait = match text.parse::<f64>() {
        Ok(seconds) => {
            Duration::try_from_secs_f64(seconds.ceil().clamp(0.0, MAX_RETRY_AFTER.as_secs_f64()))
                .ok()?
        }
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok()?,
    };
    Some(wait.min(MAX_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The test vector of the Standard Webhooks reference libraries.
    #[test]
    fn the_signature_is_the_published_one() {
        let key = BASE64_STANDARD.decode("MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw").unwrap();
        assert_eq!(
            signature(
                &key,
                "msg_p5jXN8AQM9LWM0D4loKWxJek",
                1_614_265_330,
                r#"{"test": 2432232314}"#
            ),
            "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="
        );
    }
}
