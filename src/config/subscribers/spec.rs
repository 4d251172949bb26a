//! A subscriber's settings, checked and compiled.

use std::{collections::BTreeMap, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use secrecy::{ExposeSecret, SecretString};
use url::Url;

use super::{DeliveryOrder, HandlerName, Selection, SubscriberSettings, selection::check_binding};
use crate::{
    config::{RetryPolicy, placeholders},
    event::{Catalog, Expression, FilterSpec, Variable, Violation},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);
const DEFAULT_ACK_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_WEBHOOK_PARK_AFTER: Duration = Duration::from_hours(24);
const DEFAULT_PULL_PARK_AFTER: Duration = Duration::from_hours(1);
const DEFAULT_DISABLE_AFTER: Duration = Duration::from_hours(5 * 24);
const DEFAULT_CONCURRENCY: usize = 16;
const MAX_BINDINGS: usize = 1000;
/// The request depends on these.
const RESERVED_HEADERS: [&str; 7] = [
    "connection",
    "content-length",
    "host",
    "transfer-encoding",
    "webhook-id",
    "webhook-signature",
    "webhook-timestamp",
];

pub struct SubscriberSpec {
    pub name: String,
    /// As written, with the secrets that variables hold.
    pub settings: SubscriberSettings,
    pub selection: Selection,
    pub handler: HandlerSpec,
}

pub enum HandlerSpec {
    Log,
    Audit,
    Webhook(Box<WebhookSpec>),
    Pull { ack_timeout: Duration },
}

/// It has no `Debug`: the URL and the headers are as secret as the key.
pub struct WebhookSpec {
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Option<Expression>,
    pub timeout: Duration,
    pub batch: usize,
    /// The time between the starts of two requests that the setting `rate` asks for.
    pub spacing: Option<Duration>,
    pub disable_after: Option<Duration>,
}

impl SubscriberSpec {
    pub fn is_enabled(&self) -> bool {
        self.settings.enabled != Some(false)
    }

    /// Whether the relay feeds it through a queue. The others follow the log.
    pub fn has_queue(&self) -> bool {
        matches!(self.handler, HandlerSpec::Log | HandlerSpec::Audit)
    }

    pub fn is_webhook(&self) -> bool {
        matches!(self.handler, HandlerSpec::Webhook(_))
    }

    pub fn order(&self) -> DeliveryOrder {
        self.settings.ordered.unwrap_or_default()
    }

    pub fn retry(&self) -> RetryPolicy {
        self.settings.retry.unwrap_or_default()
    }

    pub fn park_after(&self) -> Duration {
        let default =
            if self.is_webhook() { DEFAULT_WEBHOOK_PARK_AFTER } else { DEFAULT_PULL_PARK_AFTER };
        self.settings.park_after.unwrap_or(default)
    }

    /// The most requests in flight.
    pub fn concurrency(&self) -> usize {
        match self.order() {
            DeliveryOrder::Log => 1,
            _ => self.settings.concurrency.unwrap_or(DEFAULT_CONCURRENCY),
        }
    }

    /// Adds all that is wrong to `errors`. Settings that a user has just given come with a catalog,
    /// and are also checked for likely mistakes. Those from the store must go on working as they are.
    pub(super) fn compile(
        name: &str,
        settings: SubscriberSettings,
        catalog: Option<&Catalog>,
        errors: &mut Vec<Violation>,
    ) -> Option<Self> {
        let selection = selection(&settings, catalog, errors);
        let handler = settings.handler.ok_or("must be webhook, pull, log or audit");
        let handler = note(errors, "/handler", handler)?;
        check_all_apply(&settings, handler, errors);
        if catalog.is_some() {
            check_for_mistakes(name, &settings, errors);
        }
        let handler = match handler {
            HandlerName::Log => HandlerSpec::Log,
            HandlerName::Audit => HandlerSpec::Audit,
            HandlerName::Webhook => HandlerSpec::Webhook(Box::new(webhook(&settings, errors)?)),
            HandlerName::Pull => HandlerSpec::Pull {
                ack_timeout: settings.ack_timeout.unwrap_or(DEFAULT_ACK_TIMEOUT),
            },
        };
        Some(Self { name: name.into(), settings, selection, handler })
    }
}

fn note<T>(
    errors: &mut Vec<Violation>,
    pointer: &str,
    result: Result<T, impl Into<String>>,
) -> Option<T> {
    result.map_err(|detail| errors.push(Violation::new(pointer, detail))).ok()
}

fn selection(
    settings: &SubscriberSettings,
    catalog: Option<&Catalog>,
    errors: &mut Vec<Violation>,
) -> Selection {
    let bindings = settings.bindings.clone().unwrap_or_default();
    if bindings.is_empty() && (settings.filter.is_none() || settings.bindings.is_some()) {
        let detail = "binds nothing. List routing keys, such as [\"*.changed\", \
                      \"event.critical.#\"], or give a filter alone: {} is everything";
        errors.push(Violation::new("/bindings", detail));
    } else if bindings.len() > MAX_BINDINGS {
        errors.push(Violation::new("/bindings", format!("must be at most {MAX_BINDINGS}")));
    } else {
        note(errors, "/bindings", bindings.iter().try_for_each(|key| check_binding(key, catalog)));
    }
    let compile = if catalog.is_some() { FilterSpec::compile } else { FilterSpec::compile_stored };
    let filter = settings.filter.as_ref().map_or(Ok(Default::default()), compile);
    let filter = filter.map_err(|Violation { pointer, detail }| {
        errors.push(Violation::new(format!("/filter{pointer}"), detail));
    });
    Selection { filter: filter.unwrap_or_default(), bindings }
}

/// A setting that would have no effect is more likely a mistake.
fn check_all_apply(given: &SubscriberSettings, handler: HandlerName, errors: &mut Vec<Violation>) {
    use HandlerName::{Pull, Webhook};
    let is_by_subject = given.ordered == Some(DeliveryOrder::Subject);
    let settings: [(_, _, &[HandlerName]); 12] = [
        ("url", given.url.is_some(), &[Webhook]),
        ("body", given.body.is_some(), &[Webhook]),
        ("headers", given.headers.is_some(), &[Webhook]),
        ("batch", given.batch.is_some(), &[Webhook]),
        ("rate", given.rate.is_some(), &[Webhook]),
        ("disable_after", given.disable_after.is_some(), &[Webhook]),
        ("ack_timeout", given.ack_timeout.is_some(), &[Pull]),
        ("concurrency", given.concurrency.is_some(), &[Webhook, Pull]),
        ("park_after", given.park_after.is_some(), &[Webhook, Pull]),
        ("filter", given.filter.is_some(), &[Webhook, Pull]),
        ("after", given.after.is_some(), &[Webhook, Pull]),
        ("ordered", is_by_subject, &[Webhook, Pull]),
    ];
    for (name, _, handlers) in settings.iter().filter(|(_, is_given, _)| *is_given) {
        let wanted = match handlers {
            _ if handlers.contains(&handler) => continue,
            [Webhook] => "webhook",
            [Pull] => "pull",
            _ => "webhook or pull",
        };
        errors.push(Violation::at_member(name, format!("needs the handler {wanted}")));
    }
    if handler == Pull && given.retry.is_some() && given.park_after.is_some() {
        let detail = "has no effect on workers that have a retry setting: give one of the two";
        errors.push(Violation::at_member("park_after", detail));
    }
}

fn check_for_mistakes(name: &str, given: &SubscriberSettings, errors: &mut Vec<Violation>) {
    for (setting, value) in [("url", &given.url), ("secret", &given.secret)] {
        let value = value.as_ref().map_or("", ExposeSecret::expose_secret);
        let way = format!("in the configuration file name its variable in {setting}_env");
        note(errors, &format!("/{setting}"), placeholders::check(value, &way));
    }
    let way = format!(
        "for a subscriber in the configuration file put it in the variable \
         THROUGHLINE__SUBSCRIBERS__{}__HEADERS__NAME, where NAME is the header's",
        name.to_uppercase()
    );
    let mut headers = given.headers.iter().flat_map(BTreeMap::values);
    note(
        errors,
        "/headers",
        headers.try_for_each(|value| placeholders::check(value.expose_secret(), &way)),
    );
    if let Some(body) = &given.body {
        note(errors, "/body", Expression::checked(body, &Variable::FACT));
    }
}

fn webhook(settings: &SubscriberSettings, errors: &mut Vec<Violation>) -> Option<WebhookSpec> {
    if let Some(secret) = &settings.secret {
        note(errors, "/secret", signing_key(secret.expose_secret()));
    }
    let body =
        settings.body.as_ref().map(|source| Expression::compile(source, Variable::FACT.name));
    let body = note(errors, "/body", body.transpose()).flatten();
    let headers = note(errors, "/headers", headers(settings.headers.as_ref())).unwrap_or_default();
    let url = settings.url.as_ref().ok_or("is required").and_then(http_url);
    Some(WebhookSpec {
        url: note(errors, "/url", url)?,
        headers,
        body,
        timeout: settings.timeout.unwrap_or(DEFAULT_TIMEOUT),
        batch: settings.batch.unwrap_or(1),
        spacing: settings.rate.as_ref().map(|rate| rate.period / rate.events),
        disable_after: settings.disable_after.unwrap_or(Some(DEFAULT_DISABLE_AFTER)),
    })
}

pub fn signing_key(secret: &str) -> Result<Vec<u8>, &'static str> {
    let key = secret.trim().strip_prefix("whsec_").and_then(|key| BASE64_STANDARD.decode(key).ok());
    key.filter(|key| key.len() >= 16).ok_or(
        "must be whsec_ and then at least 16 bytes in base64: `echo whsec_$(openssl rand -base64 \
         32)` makes one",
    )
}

pub fn http_url(text: &SecretString) -> Result<Url, &'static str> {
    let url = text.expose_secret().trim().parse().ok();
    url.filter(|url: &Url| matches!(url.scheme(), "http" | "https"))
        .ok_or("must be an http or https URL")
}

fn headers(given: Option<&BTreeMap<String, SecretString>>) -> Result<HeaderMap, String> {
    let mut headers = HeaderMap::new();
    for (name, value) in given.into_iter().flatten() {
        let name = HeaderName::try_from(name).map_err(|_| "has a name that no header can have")?;
        if RESERVED_HEADERS.contains(&name.as_str()) {
            return Err(format!("must not set {name}"));
        }
        let value = value.expose_secret().trim();
        if !value.is_ascii() {
            return Err(format!(
                "has a character outside ASCII in the value of {name}. Encode it as the receiver expects"
            ));
        }
        let mut value = HeaderValue::try_from(value)
            .map_err(|_| "has a value with a line break or another control character")?;
        value.set_sensitive(true);
        headers.try_insert(name, value).map_err(|_| "has too many headers")?;
    }
    Ok(headers)
}
