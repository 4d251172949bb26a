//! Subscribers, with their secrets resolved and their expressions compiled.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use secrecy::ExposeSecret;
use url::Url;

use super::{
    Checker, RetryPolicy, Settings,
    settings::{HandlerName, Subscriber},
    values::plain_name,
};
use crate::event::Expression;

const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(15);
/// An unordered subscriber's retry delays after a failure that may be the receiver's fault rather
/// than the fact's. The last delay repeats.
pub const AMBIGUOUS_FAILURE_DELAYS: [Duration; 4] = [
    Duration::from_secs(1),
    Duration::from_secs(4),
    Duration::from_secs(15),
    Duration::from_secs(60),
];

#[derive(Clone)]
pub struct SubscriberSpec {
    pub name: String,
    pub bindings: Vec<String>,
    pub ordered: bool,
    pub retry: RetryPolicy,
    pub handler: HandlerSpec,
}

impl SubscriberSpec {
    /// Every distinct delay for which this subscriber needs a delay queue.
    pub fn retry_delays(&self) -> Vec<Duration> {
        let mut delays = self.retry.delays();
        if matches!(&self.handler, HandlerSpec::Webhook(webhook) if !webhook.has_own_retry) {
            delays.extend(AMBIGUOUS_FAILURE_DELAYS);
        }
        delays.sort();
        delays.dedup();
        if self.ordered { Vec::new() } else { delays }
    }
}

#[derive(Clone)]
pub enum HandlerSpec {
    Log,
    Audit,
    Webhook(Arc<WebhookSpec>),
}

/// It has no `Debug`: the URL is as secret as the key.
pub struct WebhookSpec {
    pub url: Url,
    pub signing_key: Option<Vec<u8>>,
    pub body: Option<Expression>,
    pub timeout: Duration,
    /// Whether `retry` is set explicitly. It then applies to every error response that does not
    /// signal an outage.
    pub has_own_retry: bool,
    pub proxy: Option<Url>,
}

pub(super) fn specs(settings: &Settings, check: &mut Checker<'_>) -> Vec<SubscriberSpec> {
    let proxy = settings.webhooks.proxy.as_ref().and_then(|proxy| {
        check.ok_or_report(&["webhooks", "proxy"], http_url(proxy.expose_secret().trim()))
    });
    let enabled = settings.subscribers.iter().filter(|(_, given)| given.enabled != Some(false));
    enabled.filter_map(|(name, given)| spec(name, given, proxy.as_ref(), check)).collect()
}

fn spec(
    name: &str,
    given: &Subscriber,
    proxy: Option<&Url>,
    check: &mut Checker<'_>,
) -> Option<SubscriberSpec> {
    check.ok_or_report(&["subscribers", name], plain_name(name));
    check.ok_or_report(&["subscribers", name, "bindings"], check_bindings(&given.bindings));
    let handler = given.handler.ok_or("must be webhook, log or audit");
    let handler = match check.ok_or_report(&["subscribers", name, "handler"], handler)? {
        HandlerName::Log => HandlerSpec::Log,
        HandlerName::Audit => HandlerSpec::Audit,
        HandlerName::Webhook => HandlerSpec::Webhook(Arc::new(webhook(name, given, proxy, check)?)),
    };
    let for_webhooks = given.url.is_some() || given.url_env.is_some() || given.body.is_some();
    if for_webhooks && given.handler != Some(HandlerName::Webhook) {
        check.report(
            &["subscribers", name, "handler"],
            "must be webhook, since a url or a body is given",
        );
    }
    Some(SubscriberSpec {
        name: name.into(),
        bindings: given.bindings.clone(),
        ordered: given.ordered.unwrap_or(true),
        retry: given.retry.unwrap_or_default(),
        handler,
    })
}

fn check_bindings(bindings: &[String]) -> Result<(), String> {
    let whole_word = |word: &str| word.len() == 1 || !word.contains(['*', '#']);
    let usable = |key: &&String| (1..=255).contains(&key.len()) && key.split('.').all(whole_word);
    match bindings.iter().find(|key| !usable(key)) {
        _ if bindings.is_empty() => {
            Err("binds nothing. List routing keys, such as [\"*.changed\", \"event.critical.#\"]"
                .into())
        }
        Some(key) => Err(format!(
            "{key:?} must be 1 to 255 bytes, with * and # only as whole words between dots"
        )),
        None => Ok(()),
    }
}

fn http_url(text: &str) -> Result<Url, &'static str> {
    let url = text.parse().ok().filter(|url: &Url| matches!(url.scheme(), "http" | "https"));
    url.ok_or("must be an http or https URL")
}

fn webhook(
    name: &str,
    given: &Subscriber,
    proxy: Option<&Url>,
    check: &mut Checker<'_>,
) -> Option<WebhookSpec> {
    let secret = check.secret(
        ["subscribers", name, "secret"],
        given.secret.as_ref(),
        given.secret_env.as_ref(),
    );
    let signing_key = secret.and_then(|(setting, secret)| {
        let key = secret.strip_prefix("whsec_").and_then(|key| BASE64_STANDARD.decode(key).ok());
        let key = key.filter(|key| key.len() >= 16).ok_or(
            "must be whsec_ and then at least 16 bytes in base64: `echo whsec_$(openssl rand -base64 32)` makes one",
        );
        check.ok_or_report(&["subscribers", name, &setting], key)
    });
    let body = given.body.as_ref().and_then(|source| {
        check.ok_or_report(&["subscribers", name, "body"], Expression::compile(source, "fact"))
    });
    let url =
        check.secret(["subscribers", name, "url"], given.url.as_ref(), given.url_env.as_ref());
    if given.url.is_none() && given.url_env.is_none() {
        check.report(&["subscribers", name, "url"], "is required, or url_env");
    }
    let (setting, url) = url?;
    Some(WebhookSpec {
        url: check.ok_or_report(&["subscribers", name, &setting], http_url(&url))?,
        signing_key,
        body,
        timeout: given.timeout.unwrap_or(WEBHOOK_TIMEOUT),
        has_own_retry: given.retry.is_some(),
        proxy: proxy.cloned(),
    })
}
