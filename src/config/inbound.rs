//! The webhooks that providers send to us.

use std::collections::BTreeMap;

use aws_lc_rs::hmac;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use super::{Checker, plain_name, signing_key};
use crate::event::AnyOf;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    Github,
    Stripe,
    Slack,
    Shopify,
    /// Any sender of Standard Webhooks.
    Standard,
}

impl Provider {
    /// What the types of its events begin with.
    pub fn type_prefix(self) -> &'static str {
        match self {
            Self::Github => "github.",
            Self::Stripe => "stripe.",
            Self::Slack => "slack.",
            Self::Shopify => "shopify.",
            Self::Standard => "",
        }
    }

    /// The key that it signs with, from the secret as it shows it.
    pub fn key(self, secret: &str) -> Result<hmac::Key, &'static str> {
        let bytes = match self {
            _ if secret.is_empty() => return Err("must not be empty"),
            Self::Standard => signing_key(secret)?,
            _ => secret.into(),
        };
        Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
    }
}

#[derive(Debug, Deserialize)]
#[serde(expecting = "a table", deny_unknown_fields)]
pub struct InboundSettings {
    pub provider: Option<Provider>,
    pub stream: Option<String>,
    secret: Option<Secrets>,
    secret_env: Option<AnyOf>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "must be a string or a list of strings")]
enum Secrets {
    One(SecretString),
    Many(Vec<SecretString>),
}

#[derive(Clone)]
pub struct InboundSpec {
    pub stream: Option<String>,
    pub provider: Provider,
    /// A signature by any of them is good.
    pub keys: Vec<hmac::Key>,
}

pub(super) fn specs(
    all: &BTreeMap<String, InboundSettings>,
    check: &mut Checker<'_>,
) -> BTreeMap<String, InboundSpec> {
    let specs = all.iter().filter_map(|(name, given)| {
        check.ok_or_report(&["inbound", name], plain_name(name));
        let provider = given.provider.ok_or("must be github, stripe, slack, shopify or standard");
        let provider = check.ok_or_report(&["inbound", name, "provider"], provider)?;
        let keys = secrets(name, given, check).into_iter().filter_map(|(setting, secret)| {
            check.ok_or_report(&["inbound", name, &setting], provider.key(secret.expose_secret()))
        });
        Some((
            name.clone(),
            InboundSpec { stream: given.stream.clone(), provider, keys: keys.collect() },
        ))
    });
    specs.collect()
}

/// Each with the name of the setting that gave it.
fn secrets(
    name: &str,
    given: &InboundSettings,
    check: &mut Checker<'_>,
) -> Vec<(String, SecretString)> {
    let values = match &given.secret {
        Some(Secrets::One(secret)) => std::slice::from_ref(secret),
        Some(Secrets::Many(secrets)) => secrets,
        None => &[],
    };
    let variables = given.secret_env.as_ref().map_or(&[][..], AnyOf::values);
    if values.is_empty() && variables.is_empty() {
        check.report(
            &["inbound", name, "secret_env"],
            "must name the variable that holds the secret",
        );
    }
    let pairs = (0..values.len().max(variables.len())).map(|n| (values.get(n), variables.get(n)));
    let found = pairs
        .filter_map(|(value, variable)| check.secret(["inbound", name, "secret"], value, variable));
    found.map(|(setting, secret)| (setting, secret.into())).collect()
}
