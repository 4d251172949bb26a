//! A subscriber's settings as they are written, in the file or over HTTP.

use std::{collections::BTreeMap, time::Duration};

use garde::Validate;
use secrecy::SecretString;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::Value;
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{ObjectBuilder, OneOfBuilder, RefOr, Schema, Type},
};

use crate::{
    config::{
        Rate, RetryPolicy,
        values::{duration, duration_within, whole_number},
    },
    event::{FilterSpec, MAX_SEQ},
};

#[derive(Clone, Debug, Default, Deserialize, Validate, ToSchema)]
#[serde(expecting = "a table", deny_unknown_fields)]
#[garde(allow_unvalidated)]
pub struct SubscriberSettings {
    pub handler: Option<HandlerName>,
    #[schema(ignore)]
    pub stream: Option<String>,
    pub enabled: Option<bool>,
    pub filter: Option<FilterSpec>,
    /// Routing keys. With a filter too, both must hold.
    pub bindings: Option<Vec<String>>,
    /// The seq that a new subscriber starts after. By default, the head.
    #[serde(default, deserialize_with = "whole_number")]
    #[garde(range(max = MAX_SEQ))]
    pub after: Option<u64>,
    pub ordered: Option<DeliveryOrder>,
    #[serde(default, deserialize_with = "whole_number")]
    #[garde(range(min = 1, max = 256))]
    pub concurrency: Option<usize>,
    #[serde(default, deserialize_with = "whole_number")]
    #[garde(range(min = 1, max = 1000))]
    pub batch: Option<usize>,
    #[garde(dive)]
    pub retry: Option<RetryPolicy>,
    /// For how long a failing fact is tried, where `retry` does not apply.
    #[serde(default, deserialize_with = "duration")]
    #[garde(inner(custom(duration_within("0s", "30d"))))]
    #[schema(value_type = Option<String>)]
    pub park_after: Option<Duration>,
    #[schema(value_type = Option<String>)]
    pub url: Option<SecretString>,
    #[schema(ignore)]
    pub url_env: Option<String>,
    #[schema(value_type = Option<String>)]
    pub secret: Option<SecretString>,
    #[schema(ignore)]
    pub secret_env: Option<String>,
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub headers: Option<BTreeMap<String, SecretString>>,
    /// CEL over `fact`.
    pub body: Option<String>,
    #[serde(default, deserialize_with = "duration")]
    #[garde(inner(custom(duration_within("10ms", "5m"))))]
    #[schema(value_type = Option<String>)]
    pub timeout: Option<Duration>,
    /// The most requests, such as 5/s, retries included.
    #[schema(value_type = Option<String>)]
    pub rate: Option<Rate>,
    /// A webhook that has failed for this long with no success is disabled. It may be `never`.
    #[serde(default, deserialize_with = "duration_or_never")]
    #[garde(inner(inner(custom(duration_within("1s", "366d")))))]
    #[schema(value_type = Option<String>)]
    pub disable_after: Option<Option<Duration>>,
    #[serde(default, deserialize_with = "duration")]
    #[garde(inner(custom(duration_within("10ms", "12h"))))]
    #[schema(value_type = Option<String>)]
    pub ack_timeout: Option<Duration>,
}

/// `Some(None)` stands for "never".
fn duration_or_never<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<Option<Option<Duration>>, D::Error> {
    let invalid = || D::Error::custom(r#"must be a duration, such as "5d", or "never""#);
    match String::deserialize(from).map_err(|_| invalid())?.trim() {
        "never" => Ok(Some(None)),
        text => Ok(Some(Some(humantime::parse_duration(text).map_err(|_| invalid())?))),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum HandlerName {
    Webhook,
    Pull,
    Log,
    Audit,
}

/// The setting `ordered`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum DeliveryOrder {
    /// `true`
    #[default]
    Log,
    /// `"subject"`
    Subject,
    /// `false`
    Any,
}

impl Serialize for DeliveryOrder {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Subject => out.serialize_str("subject"),
            Self::Log | Self::Any => out.serialize_bool(*self == Self::Log),
        }
    }
}

impl<'de> Deserialize<'de> for DeliveryOrder {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let given = Value::deserialize(from)?;
        // A variable's value is text, and is read as any other boolean setting is.
        let as_bool = || figment::value::Value::serialize(&given).ok()?.to_bool_lossy();
        match as_bool() {
            _ if given == "subject" => Ok(Self::Subject),
            Some(true) => Ok(Self::Log),
            Some(false) => Ok(Self::Any),
            None => Err(D::Error::custom(r#"must be true, false or "subject""#)),
        }
    }
}

impl PartialSchema for DeliveryOrder {
    fn schema() -> RefOr<Schema> {
        let by_subject =
            ObjectBuilder::new().schema_type(Type::String).enum_values(Some(["subject"]));
        OneOfBuilder::new().item(bool::schema()).item(by_subject).into()
    }
}

impl ToSchema for DeliveryOrder {}
