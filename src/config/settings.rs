//! The settings as they are written, each with the bounds that it can be checked against alone.

use std::{collections::BTreeMap, fmt, path::PathBuf, time::Duration};

use bytesize::ByteSize;
use garde::Validate;
use serde::Deserialize;

use super::{Scope, backend::BackendName, subscribers::HandlerName};
use crate::{broker::BacklogLimit, event::Classification};

#[derive(Debug, Deserialize, Validate)]
#[serde(deny_unknown_fields)]
#[garde(allow_unvalidated)]
pub struct Settings {
    pub http: Http,
    pub storage: Storage,
    #[garde(dive)]
    pub broker: Broker,
    #[garde(dive)]
    pub worker: Worker,
    #[garde(dive)]
    pub outbox: Outbox,
    #[garde(dive)]
    pub limits: Limits,
    #[garde(dive)]
    pub feed: Feed,
    #[garde(dive)]
    pub retention: Retention,
    #[garde(dive)]
    pub lifecycle: Lifecycle,
    pub log: Log,
    pub webhooks: Webhooks,
    pub keys: BTreeMap<String, Key>,
    pub types: BTreeMap<String, Type>,
    pub rules: Vec<Rule>,
    pub records: BTreeMap<String, Kind>,
    #[garde(dive)]
    pub subscribers: BTreeMap<String, Subscriber>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Http {
    pub host: String,
    pub port: u16,
    pub api_key: Option<Secret>,
    pub allowed_origins: Vec<String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Storage {
    pub backend: Option<BackendName>,
    pub data_dir: PathBuf,
    pub mongo_uri: Option<Secret>,
    pub mongo_db_name: String,
}

#[derive(Debug, Deserialize, Validate)]
#[serde(deny_unknown_fields)]
#[garde(allow_unvalidated)]
pub struct Broker {
    pub amqp_url: Option<Secret>,
    pub ca_file: Option<PathBuf>,
    #[serde(with = "humantime_serde")]
    #[garde(custom(lasts("100ms", "20m")))]
    pub max_hold: Duration,
}

#[derive(Clone, Copy, Debug, Deserialize, Validate)]
#[serde(deny_unknown_fields)]
pub struct Worker {
    #[garde(range(min = 1))]
    pub prefetch: Option<u16>,
    #[garde(dive)]
    pub retry: RetryPolicy,
}

#[derive(Clone, Copy, Debug, Deserialize, Validate)]
#[serde(deny_unknown_fields, default)]
pub struct RetryPolicy {
    #[garde(range(max = 1000))]
    pub max_retries: u32,
    #[serde(with = "humantime_serde")]
    #[garde(custom(lasts("1ms", "1h")))]
    pub initial_delay: Duration,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self { max_retries: 3, initial_delay: Duration::from_secs(1) }
    }
}

impl RetryPolicy {
    /// The delay that follows this many failed attempts, or `None` when the budget is spent.
    pub fn delay_after(self, attempts: u32) -> Option<Duration> {
        let doubled =
            self.initial_delay.saturating_mul(2_u32.saturating_pow(attempts.saturating_sub(1)));
        (attempts <= self.max_retries).then_some(doubled.min(Duration::from_hours(1)))
    }

    /// Each distinct delay.
    pub fn delays(self) -> Vec<Duration> {
        let mut delays: Vec<_> = (1..).map_while(|attempts| self.delay_after(attempts)).collect();
        delays.dedup();
        delays
    }
}

#[derive(Debug, Deserialize, Validate)]
#[serde(deny_unknown_fields)]
pub struct Outbox {
    #[garde(range(min = 1, max = 60_000))]
    pub poll_ms: u64,
}

#[derive(Clone, Copy, Debug, Deserialize, Validate)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    #[garde(custom(weighs(ByteSize::kib(1), ByteSize::gib(1))))]
    pub request_bytes: ByteSize,
    #[garde(range(min = 1))]
    pub request_events: usize,
    /// At its most, the densest JSON still fits into one MongoDB document.
    #[garde(custom(weighs(ByteSize::b(256), ByteSize::mib(2))))]
    pub event_bytes: ByteSize,
    /// At its most, an entry is still within MongoDB's 100 levels.
    #[garde(range(min = 4, max = 96))]
    pub depth: usize,
    #[garde(range(min = 1, max = 1024))]
    pub large_requests: usize,
    #[serde(with = "humantime_serde")]
    #[garde(custom(lasts("100ms", "1h")))]
    pub body_timeout: Duration,
    #[garde(range(min = 1))]
    pub backlog: u64,
    #[garde(custom(weighs(ByteSize::mib(1), ByteSize::pib(1))))]
    pub backlog_bytes: ByteSize,
}

impl Limits {
    pub fn backlog_limit(&self) -> BacklogLimit {
        BacklogLimit { messages: self.backlog, bytes: self.backlog_bytes.as_u64() }
    }
}

#[derive(Debug, Deserialize, Validate)]
#[serde(deny_unknown_fields)]
pub struct Feed {
    #[serde(with = "humantime_serde")]
    #[garde(custom(lasts("50ms", "1h")))]
    pub heartbeat: Duration,
}

#[derive(Debug, Deserialize, Validate)]
#[serde(deny_unknown_fields)]
#[garde(allow_unvalidated)]
pub struct Retention {
    #[serde(default, with = "humantime_serde")]
    pub max_age: Option<Duration>,
    pub max_bytes: Option<ByteSize>,
    /// At its least, still well above the time for which an appender trusts the head.
    #[serde(with = "humantime_serde")]
    #[garde(custom(lasts("5s", "1h")))]
    pub min_age: Duration,
    #[serde(default, with = "humantime_serde")]
    pub audit_max_age: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    pub dead_letters_max_age: Option<Duration>,
}

#[derive(Debug, Deserialize, Validate)]
#[serde(deny_unknown_fields)]
pub struct Lifecycle {
    #[serde(with = "humantime_serde")]
    #[garde(custom(lasts("0s", "1day")))]
    pub start_wait: Duration,
    #[serde(with = "humantime_serde")]
    #[garde(custom(lasts("100ms", "1h")))]
    pub drain: Duration,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Log {
    #[serde(deserialize_with = "level")]
    pub level: tracing::Level,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Webhooks {
    pub proxy: Option<Secret>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Key {
    pub key: Option<Secret>,
    pub key_env: Option<String>,
    pub scopes: Vec<Scope>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Type {
    pub schema: Option<PathBuf>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Rule {
    pub when: Option<String>,
    pub classification: Option<Classification>,
    pub tags: Vec<String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kind {
    pub schema: Option<PathBuf>,
    pub exchange: Option<String>,
}

#[derive(Debug, Default, Deserialize, Validate)]
#[serde(deny_unknown_fields, default)]
#[garde(allow_unvalidated)]
pub struct Subscriber {
    pub enabled: Option<bool>,
    pub handler: Option<HandlerName>,
    pub bindings: Vec<String>,
    pub ordered: Option<bool>,
    #[garde(dive)]
    pub retry: Option<RetryPolicy>,
    pub url: Option<Secret>,
    pub url_env: Option<String>,
    pub secret: Option<Secret>,
    pub secret_env: Option<String>,
    pub body: Option<String>,
    #[serde(with = "humantime_serde")]
    #[garde(inner(custom(lasts("10ms", "5m"))))]
    pub timeout: Option<Duration>,
}

/// Text that no log or error may show.
#[derive(Clone, Deserialize)]
#[serde(transparent)]
pub struct Secret(pub(super) String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

fn level<'de, D: serde::Deserializer<'de>>(from: D) -> Result<tracing::Level, D::Error> {
    let wrong = |_| serde::de::Error::custom("must be error, warn, info, debug or trace");
    String::deserialize(from)?.parse().map_err(wrong)
}

fn lasts(least: &'static str, most: &'static str) -> impl Fn(&Duration, &()) -> garde::Result {
    move |value, ()| {
        let [low, high] = [least, most].map(|bound| humantime::parse_duration(bound).ok());
        within(Some(*value), low..=high, format!("{least} to {most}"))
    }
}

fn weighs(least: ByteSize, most: ByteSize) -> impl Fn(&ByteSize, &()) -> garde::Result {
    move |value, ()| within(*value, least..=most, format!("{least} to {most}"))
}

fn within<T: PartialOrd>(
    value: T,
    range: std::ops::RangeInclusive<T>,
    told: String,
) -> garde::Result {
    if range.contains(&value) {
        Ok(())
    } else {
        Err(garde::Error::new(format!("must be from {told}")))
    }
}
