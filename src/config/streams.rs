//! Streams: further logs beside `main`, each with its own store, queues and retention.

use super::{Checker, Config, Settings, settings::StreamSettings};

pub const MAIN_STREAM: &str = "main";
/// With `main`.
const MAX_STREAMS: usize = 64;

/// It becomes part of the names of a folder, a database and queues. Some file systems, and MongoDB,
/// do not tell names apart by their case.
fn check_name(name: &str) -> Result<(), &'static str> {
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-');
    if name == MAIN_STREAM {
        return Err("is always there, and has the top-level settings, such as [retention]");
    }
    if !(1..=32).contains(&name.len()) || !name.bytes().all(is_allowed) {
        return Err("must be named by 1 to 32 of a-z, 0-9, _ and -");
    }
    Ok(())
}

pub fn is_stream_name(name: &str) -> bool {
    name == MAIN_STREAM || check_name(name).is_ok()
}

pub(super) fn check_retention(settings: &Settings, check: &mut Checker<'_>) {
    settings.retention.check(&["retention"], check);
    for (name, stream) in &settings.streams {
        let retention = stream.retention.inheriting(settings.retention);
        retention.check(&["streams", name, "retention"], check);
    }
}

pub(super) fn check(settings: &Settings, check: &mut Checker<'_>) {
    for name in settings.streams.keys() {
        check.ok_or_report(&["streams", name], check_name(name));
    }
    if settings.streams.keys().filter(|name| *name != MAIN_STREAM).count() >= MAX_STREAMS {
        check.report(&["streams"], format!("may be at most {MAX_STREAMS}, with main"));
    }
    let subscribers = settings
        .subscribers
        .iter()
        .map(|(name, given)| (["subscribers", name, "stream"], given.stream.as_slice()));
    let alerts = settings
        .alerts
        .iter()
        .map(|(name, given)| (["alerts", name, "stream"], given.stream.as_slice()));
    let inbound = settings
        .inbound
        .iter()
        .map(|(name, given)| (["inbound", name, "stream"], given.stream.as_slice()));
    let keys = settings.keys.iter().map(|(name, given)| {
        (["keys", name, "streams"], given.streams.as_deref().unwrap_or_default())
    });
    for (path, names) in subscribers.chain(alerts).chain(inbound).chain(keys) {
        for name in names
            .iter()
            .filter(|name| *name != MAIN_STREAM && !settings.streams.contains_key(*name))
        {
            check.report(&path, format!("names {name:?}, which is not among the [streams]"));
        }
    }
}

impl Config {
    /// The same, with only what belongs to one stream.
    pub fn for_stream(&self, name: &str) -> Self {
        let is_ours = |stream: &Option<String>| stream.as_deref().unwrap_or(MAIN_STREAM) == name;
        let (mut config, shared) = (self.clone(), self.settings.retention);
        if let Some(StreamSettings { retention, .. }) = self.settings.streams.get(name) {
            config.retention = retention.inheriting(shared);
            // The node does not wait for it, but keeps trying in the background.
            config.start_wait = std::time::Duration::ZERO;
        }
        config.stream = name.into();
        config.subscribers.retain(|spec| is_ours(&spec.settings.stream));
        config.alerts.retain(|_, spec| is_ours(&spec.settings.stream));
        config.inbound.retain(|_, spec| is_ours(&spec.stream));
        config
    }
}
