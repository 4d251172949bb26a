//! How single values are read and checked. No error repeats a value that could be a secret.

use std::{net::IpAddr, time::Duration};

use bytesize::ByteSize;
use humantime_serde::Serde;
use ipnet::IpNet;
use serde::{Deserialize, Deserializer, de::Error};

/// The pipeline's own exchanges cannot also be a record kind's.
const RESERVED_EXCHANGES: [&str; 3] = ["events", "events.dlx", "facts"];

pub(super) fn whole_number<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<T, D::Error> {
    T::deserialize(from)
        .map_err(|_| D::Error::custom("must be a whole number, neither negative nor too large"))
}

pub(super) fn duration<'de, D: Deserializer<'de>, T>(from: D) -> Result<T, D::Error>
where
    Serde<T>: Deserialize<'de>,
{
    let invalid = |_| D::Error::custom(r#"must be a duration, such as "500ms", "30s" or "7d""#);
    humantime_serde::deserialize(from).map_err(invalid)
}

/// A bare address is a network of one.
pub(super) fn networks<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<IpNet>, D::Error> {
    let wrong = || D::Error::custom(r#"must be a list such as ["10.0.0.0/8", "192.168.1.7"]"#);
    let parse = |text: &String| text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    let texts = Vec::<String>::deserialize(from).map_err(|_| wrong())?;
    texts.iter().map(|text| parse(text).map_err(|_| wrong())).collect()
}

pub(super) fn level<'de, D: Deserializer<'de>>(from: D) -> Result<tracing::Level, D::Error> {
    let invalid = |_| D::Error::custom("must be error, warn, info, debug or trace");
    String::deserialize(from)?.parse().map_err(invalid)
}

pub(super) fn duration_within(
    min: &'static str,
    max: &'static str,
) -> impl Fn(&Duration, &()) -> garde::Result {
    move |value, ()| {
        let [low, high] = [min, max].map(|bound| humantime::parse_duration(bound).ok());
        require((low..=high).contains(&Some(*value)), format!("must be from {min} to {max}"))
    }
}

pub(super) fn size_within(
    min: ByteSize,
    max: ByteSize,
) -> impl Fn(&ByteSize, &()) -> garde::Result {
    move |value, ()| require((min..=max).contains(value), format!("must be from {min} to {max}"))
}

pub(super) fn exchange_name(name: &str, (): &()) -> garde::Result {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte);
    let is_reserved = RESERVED_EXCHANGES.contains(&name) || name.starts_with("amq.");
    let message = "must be up to 200 letters, digits and - _ . : and none of events, events.dlx, \
                  facts and amq.*";
    require(!is_reserved && name.len() <= 200 && name.bytes().all(is_allowed), message.into())
}

pub(super) fn origins(origins: &[String], (): &()) -> garde::Result {
    origins.iter().try_for_each(|origin| {
        let parsed = url::Url::parse(origin).ok().map(|url| url.origin());
        let as_sent =
            parsed.filter(url::Origin::is_tuple).map(|origin| origin.ascii_serialization());
        let example = as_sent.as_deref().unwrap_or("https://app.example");
        let detail =
            format!("{origin:?} is not an origin as browsers send it, such as {example:?}");
        require(as_sent.as_ref() == Some(origin), detail)
    })
}

/// Validates the name of a key, a subscriber or an inbound webhook.
pub fn plain_name(name: &str) -> garde::Result {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    let message = "must be named by 1 to 64 letters, digits, _ and -";
    require((1..=64).contains(&name.len()) && name.bytes().all(is_allowed), message.into())
}

fn require(condition: bool, detail: String) -> garde::Result {
    if condition { Ok(()) } else { Err(garde::Error::new(detail)) }
}
