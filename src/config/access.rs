//! Keys, and who can reach the server without one.

use std::net::IpAddr;

use secrecy::{ExposeSecret, SecretString};

use super::{Checker, Grant, Scope, Settings};
use crate::event::Violation;

/// A key from the file or the environment.
#[derive(Clone, Debug)]
pub struct ApiKey {
    pub secret: SecretString,
    pub grant: Grant,
}

pub(super) fn keys(settings: &Settings, check: &mut Checker<'_>) -> Vec<ApiKey> {
    let (http, mut keys) = (&settings.http, Vec::new());
    if let Some(secret) = &http.api_key {
        check.ok_or_report(&["http", "api_key"], check_secret(secret.expose_secret(), &keys));
        let grant =
            Grant { name: "API_KEY".into(), scopes: vec![Scope::Admin], ..Grant::default() };
        keys.push(ApiKey { secret: secret.clone(), grant });
    }
    for (name, key) in &settings.keys {
        let grant = Grant {
            name: name.clone(),
            scopes: key.scopes.clone(),
            filter: key.filter.clone(),
            streams: key.streams.clone(),
            subscribers: key.subscribers.clone(),
            rate: key.rate.clone(),
        };
        for Violation { pointer, detail } in grant.violations() {
            let setting = pointer.split('/').skip(1).filter(|setting| *setting != "name");
            check.report(&["keys", name].into_iter().chain(setting).collect::<Vec<_>>(), detail);
        }
        let found = check.secret(["keys", name, "key"], key.key.as_ref(), key.key_env.as_ref());
        let Some((setting, secret)) = found else {
            check.report(&["keys", name, "key_env"], "must name the variable that holds the key");
            continue;
        };
        check.ok_or_report(&["keys", name, &setting], check_secret(&secret, &keys));
        keys.push(ApiKey { secret: secret.into(), grant });
    }

    let is_loopback =
        http.host == "localhost" || http.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    if !is_loopback && http.api_key.is_none() && settings.keys.is_empty() {
        let detail = "is not a loopback address, so a key is needed: set API_KEY";
        check.report(&["http", "host"], detail);
    }
    keys
}

fn check_secret(secret: &str, others: &[ApiKey]) -> Result<(), String> {
    let is_url_safe = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
    if secret.len() < 16 || !secret.bytes().all(is_url_safe) {
        return Err("must be at least 16 of A-Z, a-z, 0-9, -, ., _ and ~. `openssl rand -hex 16` \
                    makes one"
            .into());
    }
    match others.iter().find(|other| other.secret.expose_secret() == secret) {
        Some(same) => Err(format!("is the same key as {}", same.grant.name)),
        None => Ok(()),
    }
}
