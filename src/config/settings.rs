//! The settings as they are written, with the bounds that can be checked on each one in isolation.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use bytesize::ByteSize;
use garde::Validate;
use ipnet::IpNet;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use super::{
    AlertSettings, RetryPolicy, SubscriberSettings, backup::BackupSettings,
    inbound::InboundSettings, retention::Retention,
};
use super::{
    Checker, Rate, Scope, placeholders,
    values::{
        duration, duration_within, exchange_name, level, networks, origins, size_within,
        whole_number,
    },
};
use crate::{
    broker::BacklogLimit,
    event::{Classification, FilterSpec},
};

#[derive(Debug, Deserialize, Validate)]
#[serde(expecting = "a table", deny_unknown_fields)]
#[garde(allow_unvalidated)]
pub struct Settings {
    #[garde(dive)]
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
    pub backup: BackupSettings,
    #[garde(dive)]
    pub lifecycle: Lifecycle,
    pub log: Log,
    pub webhooks: Webhooks,
    pub keys: BTreeMap<String, KeySettings>,
    pub inbound: BTreeMap<String, InboundSettings>,
    pub types: BTreeMap<String, Type>,
    pub rules: Vec<Rule>,
    #[garde(dive)]
    pub records: BTreeMap<String, Kind>,
    #[garde(dive)]
    pub subscribers: BTreeMap<String, SubscriberSettings>,
    pub alerts: BTreeMap<String, AlertSettings>,
    #[garde(dive)]
    pub streams: BTreeMap<String, StreamSettings>,
}

#[derive(Debug, Deserialize, Validate)]
#[serde(expecting = "a table", deny_unknown_fields)]
#[garde(allow_unvalidated)]
pub struct Http {
    pub host: String,
    #[serde(deserialize_with = "whole_number")]
    pub port: u16,
    pub api_key: Option<SecretString>,
    #[garde(custom(origins))]
    pub allowed_origins: Vec<String>,
}

#[derive(Debug, Deserialize)]
#[serde(expecting = "a table", deny_unknown_fields)]
pub struct Storage {
    pub backend: Option<BackendName>,
    pub data_dir: PathBuf,
    pub mongo_uri: Option<SecretString>,
    pub mongo_db_name: String,
}

#[derive(Debug, Deserialize, Validate)]
#[serde(expecting = "a table", deny_unknown_fields)]
#[garde(allow_unvalidated)]
pub struct Broker {
    pub amqp_url: Option<SecretString>,
    pub ca_file: Option<PathBuf>,
    #[serde(deserialize_with = "duration")]
    #[garde(custom(duration_within("100ms", "20m")))]
    pub max_hold: Duration,
}

#[derive(Clone, Copy, Debug, Deserialize, Validate)]
#[serde(expecting = "a table", deny_unknown_fields)]
pub struct Worker {
    #[garde(range(min = 1))]
    #[serde(default, deserialize_with = "whole_number")]
    pub prefetch: Option<u16>,
    #[garde(skip)]
    pub competing: bool,
    #[serde(deserialize_with = "duration")]
    #[garde(custom(duration_within("10s", "1h")))]
    pub takeover_timeout: Duration,
    #[garde(dive)]
    pub retry: RetryPolicy,
}

#[derive(Debug, Deserialize, Validate)]
#[serde(expecting = "a table", deny_unknown_fields)]
pub struct Outbox {
    #[garde(range(min = 1, max = 60_000))]
    #[serde(deserialize_with = "whole_number")]
    pub poll_ms: u64,
}

#[derive(Clone, Copy, Debug, Deserialize, Validate)]
#[serde(expecting = "a table", deny_unknown_fields)]
pub struct Limits {
    #[garde(custom(size_within(ByteSize::kib(1), ByteSize::gib(1))))]
    pub request_bytes: ByteSize,
    #[garde(range(min = 1))]
    #[serde(deserialize_with = "whole_number")]
    pub request_events: usize,
    /// At the maximum, even the densest JSON still fits into one MongoDB document.
    #[garde(custom(size_within(ByteSize::b(256), ByteSize::mib(2))))]
    pub event_bytes: ByteSize,
    /// At the maximum, an entry is still within MongoDB's limit of 100 nesting levels.
    #[garde(range(min = 4, max = 96))]
    #[serde(deserialize_with = "whole_number")]
    pub depth: usize,
    #[garde(range(min = 1, max = 1024))]
    #[serde(deserialize_with = "whole_number")]
    pub large_requests: usize,
    #[serde(deserialize_with = "duration")]
    #[garde(custom(duration_within("100ms", "1h")))]
    pub body_timeout: Duration,
    #[garde(range(min = 1))]
    #[serde(deserialize_with = "whole_number")]
    pub backlog: u64,
    #[garde(custom(size_within(ByteSize::mib(1), ByteSize::pib(1))))]
    pub backlog_bytes: ByteSize,
}

impl Limits {
    pub fn backlog_limit(&self) -> BacklogLimit {
        BacklogLimit { messages: self.backlog, bytes: self.backlog_bytes.as_u64() }
    }
}

#[derive(Debug, Deserialize, Validate)]
#[serde(expecting = "a table", deny_unknown_fields)]
pub struct Feed {
    #[serde(deserialize_with = "duration")]
    #[garde(custom(duration_within("50ms", "1h")))]
    pub heartbeat: Duration,
}

#[derive(Debug, Deserialize, Validate)]
#[serde(expecting = "a table", deny_unknown_fields)]
pub struct Lifecycle {
    #[serde(deserialize_with = "duration")]
    #[garde(custom(duration_within("0s", "1day")))]
    pub start_wait: Duration,
    #[serde(deserialize_with = "duration")]
    #[garde(custom(duration_within("100ms", "1h")))]
    pub drain: Duration,
}

#[derive(Debug, Deserialize)]
#[serde(expecting = "a table", deny_unknown_fields)]
pub struct Log {
    #[serde(deserialize_with = "level")]
    pub level: tracing::Level,
}

#[derive(Debug, Deserialize)]
#[serde(expecting = "a table", deny_unknown_fields)]
pub struct Webhooks {
    pub proxy: Option<SecretString>,
    #[serde(deserialize_with = "networks")]
    pub allowed_networks: Vec<IpNet>,
}

#[derive(Debug, Deserialize)]
#[serde(expecting = "a table", deny_unknown_fields)]
pub struct Type {
    pub schema: Option<PathBuf>,
    pub subject: Option<String>,
    pub enabled: Option<bool>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(expecting = "a table", deny_unknown_fields, default)]
pub struct Rule {
    pub when: Option<String>,
    pub classification: Option<Classification>,
    pub tags: Vec<String>,
}

#[derive(Debug, Deserialize, Validate)]
#[serde(expecting = "a table", deny_unknown_fields)]
#[garde(allow_unvalidated)]
pub struct Kind {
    pub schema: Option<PathBuf>,
    #[garde(inner(custom(exchange_name)))]
    pub exchange: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendName {
    Services,
    Embedded,
}

#[derive(Debug, Default, Deserialize)]
#[serde(expecting = "a table", deny_unknown_fields, default)]
pub struct KeySettings {
    pub(super) key: Option<SecretString>,
    pub(super) key_env: Option<String>,
    pub(super) scopes: Vec<Scope>,
    pub(super) filter: Option<FilterSpec>,
    pub streams: Option<Vec<String>>,
    pub(super) subscribers: Option<Vec<String>>,
    pub(super) rate: Option<Rate>,
}

#[derive(Debug, Deserialize, Validate)]
#[serde(expecting = "a table", deny_unknown_fields)]
#[garde(allow_unvalidated)]
pub struct StreamSettings {
    /// It does not take that of `main`, so a stream keeps everything unless it is told otherwise.
    #[serde(default)]
    #[garde(dive)]
    pub retention: Retention,
    pub mongo_uri: Option<SecretString>,
    pub mongo_uri_env: Option<String>,
    pub amqp_url: Option<SecretString>,
    pub amqp_url_env: Option<String>,
}

impl Settings {
    /// Refuses placeholders in the settings that have no twin ending in `_env`.
    /// [`Checker::secret`] checks the others.
    pub(super) fn check_placeholders(&self, checker: &mut Checker<'_>) {
        let Settings { http, storage, broker, webhooks, .. } = self;
        let secrets = [
            (["http", "api_key"], &http.api_key, "API_KEY"),
            (["storage", "mongo_uri"], &storage.mongo_uri, "MONGO_URI"),
            (["broker", "amqp_url"], &broker.amqp_url, "AMQP_URL"),
            (["webhooks", "proxy"], &webhooks.proxy, "THROUGHLINE__WEBHOOKS__PROXY"),
        ];
        for (path, value, variable) in secrets {
            let value = value.as_ref().map_or("", ExposeSecret::expose_secret);
            checker.ok_or_report(
                &path,
                placeholders::check(value, &format!("put it in the variable {variable}")),
            );
        }

        let (path, folder) = (["storage", "data_dir"], storage.data_dir.to_string_lossy());
        checker
            .ok_or_report(&path, placeholders::check(&folder, "put it in the variable DATA_DIR"));
        if folder.starts_with('~') {
            let detail = "begins with ~, which only a shell expands, so a directory of that name would \
                      be made. Write the full path";
            checker.report(&path, detail);
        }
    }
}
