//! The `webhook` handler: one POST for each fact, signed as Standard Webhooks describes.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD};
use reqwest::{Client, ClientBuilder, Proxy, Response, header, redirect};

use crate::{
    config::WebhookSpec,
    outage::root_cause,
    outbox::{Failure, Handler, Received},
};

const MAX_RETRY_AFTER: Duration = Duration::from_hours(1);

pub struct Webhook {
    spec: Arc<WebhookSpec>,
    client: Client,
}

impl Webhook {
    pub fn new(spec: Arc<WebhookSpec>) -> reqwest::Result<Self> {
        // The URL is a secret, so it goes to no proxy that the environment happens to name.
        let proxy = spec.proxy.clone().map(Proxy::all).transpose()?;
        let client = (proxy.into_iter().fold(Client::builder().no_proxy(), ClientBuilder::proxy))
            .user_agent(concat!("throughline/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .timeout(spec.timeout)
            .build()?;
        Ok(Self { spec, client })
    }

    async fn post(&self, Received { header, json }: &Received) -> Result<(), Failure> {
        let body = match &self.spec.body {
            Some(body) => body
                .render(json.view())
                .map_err(|e| Failure::Invalid(format!("its body expression failed: {e}")))?,
            None => json.view().get().to_owned(),
        };
        let id = format!("{}_{}", header.log, header.seq);
        let timestamp = jiff::Timestamp::now().as_second();
        let mut request = (self.client.post(self.spec.url.clone()))
            .header(header::CONTENT_TYPE, "application/json")
            .header("webhook-id", &id)
            .header("webhook-timestamp", timestamp);
        if let Some(key) = &self.spec.signing_key {
            request = request.header("webhook-signature", signature(key, &id, timestamp, &body));
        }
        if let Some(traceparent) =
            header.traceparent.as_ref().and_then(|t| header::HeaderValue::try_from(t).ok())
        {
            request = request.header("traceparent", traceparent);
        }

        let mut response =
            request.body(body).send().await.map_err(|error| self.unreachable(error))?;
        let (cause, retry_after) =
            (format!("the receiver answered {}", response.status()), retry_after(&response));
        // Reading a short answer to its end lets the connection be used again.
        if response.content_length().is_some_and(|length| length <= 4096) {
            while let Ok(Some(_)) = response.chunk().await {}
        }
        match response.status().as_u16() {
            200..300 => Ok(()),
            429 | 502 | 503 | 504 => Err(Failure::Unavailable { cause, retry_after }),
            _ if self.spec.has_own_retry => Err(Failure::Failed { cause, retry_after }),
            400 | 413 | 415 | 422 => Err(Failure::Failed { cause, retry_after }),
            408 | 520..=530 => Err(Failure::Unavailable { cause, retry_after }),
            _ => Err(Failure::Unclear { cause, retry_after }),
        }
    }

    /// Reports only the root cause, with even the host redacted, since the URL is a secret.
    fn unreachable(&self, error: reqwest::Error) -> Failure {
        let root = root_cause(&error.without_url());
        let root = root.replace(self.spec.url.host_str().unwrap_or("<host>"), "<host>");
        Failure::Unavailable {
            cause: format!("the receiver is unreachable: {root}"),
            retry_after: None,
        }
    }
}

#[async_trait]
impl Handler for Webhook {
    async fn handle(&self, facts: &[Received]) -> Result<(), Failure> {
        for fact in facts {
            self.post(fact).await?;
        }
        Ok(())
    }
}

fn signature(key: &[u8], id: &str, timestamp: i64, body: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, key);
    let tag = hmac::sign(&key, format!("{id}.{timestamp}.{body}").as_bytes());
    format!("v1,{}", BASE64_STANDARD.encode(tag))
}

fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    let wait = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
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
