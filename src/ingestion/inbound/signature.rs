//! How each provider signs a request. All use HMAC-SHA256 over some text and then the body.

use actix_web::HttpRequest;
use aws_lc_rs::{constant_time::verify_slices_are_equal, hmac};
use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;

use crate::{
    config::Provider,
    http::{Problem, header_text},
};

/// How far a signed time may be from ours, as in the providers' own libraries.
const TOLERANCE_SECONDS: u64 = 300;

/// What a request's headers claim.
pub(super) struct Signature {
    /// The signed text that comes before the body.
    prefix: String,
    /// A provider that is changing its secret signs with both.
    candidates: Vec<Vec<u8>>,
}

/// Svix, whose scheme became Standard Webhooks, has the same headers under its own name.
pub(super) fn standard_header<'r>(request: &'r HttpRequest, name: &str) -> Option<&'r str> {
    ["webhook", "svix"].iter().find_map(|prefix| header_text(request, format!("{prefix}-{name}")))
}

impl Signature {
    /// Fails if a header is missing or the signed time is stale, so the body need not be read.
    pub fn of(provider: Provider, request: &HttpRequest, now: Timestamp) -> Result<Self, Problem> {
        let missing = |name: &str| Problem::unauthorized(format!("the header {name} is missing"));
        let header = |name| header_text(request, name).ok_or_else(|| missing(name));
        let standard = |name| {
            standard_header(request, name).ok_or_else(|| missing(&format!("webhook-{name}")))
        };
        let hex = |text: &str, scheme: &str| hex::decode(text.trim().strip_prefix(scheme)?).ok();
        let base64 =
            |text: &str, scheme: &str| BASE64_STANDARD.decode(text.strip_prefix(scheme)?).ok();

        let (prefix, candidates) = match provider {
            Provider::Github => {
                (String::new(), Vec::from_iter(hex(header("X-Hub-Signature-256")?, "sha256=")))
            }
            Provider::Shopify => {
                (String::new(), Vec::from_iter(base64(header("X-Shopify-Hmac-Sha256")?, "")))
            }
            Provider::Stripe => {
                let parts = header("Stripe-Signature")?.split(',');
                let time = parts.clone().find_map(|part| part.trim().strip_prefix("t="));
                let time = fresh(time.unwrap_or_default(), now)?;
                (format!("{time}."), parts.filter_map(|part| hex(part, "v1=")).collect())
            }
            Provider::Slack => {
                let time = fresh(header("X-Slack-Request-Timestamp")?, now)?;
                (format!("v0:{time}:"), Vec::from_iter(hex(header("X-Slack-Signature")?, "v0=")))
            }
            Provider::Standard => {
                let (id, time) = (standard("id")?, fresh(standard("timestamp")?, now)?);
                let parts = standard("signature")?.split(' ');
                (format!("{id}.{time}."), parts.filter_map(|part| base64(part, "v1,")).collect())
            }
        };
        Ok(Self { prefix, candidates })
    }

    pub fn verify(&self, keys: &[hmac::Key], body: &[u8]) -> Result<(), Problem> {
        let has_signed = |key: &hmac::Key| {
            let mut context = hmac::Context::with_key(key);
            context.update(self.prefix.as_bytes());
            context.update(body);
            let expected = context.sign();
            self.candidates
                .iter()
                .any(|given| verify_slices_are_equal(given, expected.as_ref()).is_ok())
        };
        if keys.iter().any(has_signed) {
            return Ok(());
        }
        Err(Problem::unauthorized("the signature does not match: check the secret"))
    }
}

fn fresh(time: &str, now: Timestamp) -> Result<&str, Problem> {
    if time.parse().is_ok_and(|time: i64| time.abs_diff(now.as_second()) <= TOLERANCE_SECONDS) {
        return Ok(time);
    }
    Err(Problem::unauthorized(format!(
        "the signed time must be within {TOLERANCE_SECONDS} seconds of now"
    )))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use actix_web::test::TestRequest;
    use serde::Deserialize;

    use super::*;

    /// `origin` in the file says where each is from.
    #[derive(Deserialize)]
    struct Vector {
        provider: Provider,
        secret: String,
        time: i64,
        headers: BTreeMap<String, String>,
        body: String,
    }

    #[test]
    fn the_providers_own_signatures_hold_for_their_body_secret_and_time_only() {
        let vectors: Vec<Vector> =
            serde_json::from_str(include_str!("../../../tests/fixtures/inbound.json")).unwrap();
        assert!(vectors.len() >= 5);
        for Vector { provider, secret, time, headers, body } in vectors {
            let request = headers
                .into_iter()
                .fold(TestRequest::post(), TestRequest::insert_header)
                .to_http_request();
            let holds = |secrets: &[&str], body: &str, time| {
                let keys: Vec<_> =
                    secrets.iter().map(|secret| provider.key(secret).unwrap()).collect();
                let signature =
                    Signature::of(provider, &request, Timestamp::from_second(time).unwrap());
                signature.and_then(|signature| signature.verify(&keys, body.as_bytes())).is_ok()
            };
            let other = "whsec_b3RoZXItc2VjcmV0LW9mLWxlbmd0aA==";
            assert!(holds(&[other, &secret], &body, time + 300), "{provider:?}");
            assert!(!holds(&[other], &body, time) && !holds(&[&secret], &format!("{body} "), time));
            let signs_time = !matches!(provider, Provider::Github | Provider::Shopify);
            assert_eq!(
                [301, -301].map(|offset| holds(&[&secret], &body, time + offset)),
                [!signs_time; 2]
            );
        }
    }
}
