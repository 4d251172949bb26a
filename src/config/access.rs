//! Keys, and who can reach the server without one.

use std::net::IpAddr;

use serde::Deserialize;

use super::{Check, Secret, Settings, is_plain_name};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    Ingest,
    Records,
    Read,
    /// All of the others, dead letters and audit.
    Admin,
}

impl Scope {
    pub const ALL: [Self; 4] = [Self::Ingest, Self::Records, Self::Read, Self::Admin];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ingest => "ingest",
            Self::Records => "records",
            Self::Read => "read",
            Self::Admin => "admin",
        }
    }
}

#[derive(Clone, Debug)]
pub struct ApiKey {
    pub name: String,
    pub secret: Secret,
    pub scopes: Vec<Scope>,
}

pub(super) fn keys(settings: &Settings, check: &mut Check<'_>) -> Vec<ApiKey> {
    let mut keys: Vec<ApiKey> = Vec::new();
    let mut add = |check: &mut Check<'_>,
                   path: &[&str],
                   name: &str,
                   secret: &str,
                   scopes: &[Scope]| {
        let url_safe = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
        if secret.len() < 16 || !secret.bytes().all(url_safe) {
            check.fault(path, "must be at least 16 of A-Z, a-z, 0-9, -, ., _ and ~. `openssl rand -hex 16` makes one");
        } else if let Some(twin) = keys.iter().find(|key| key.secret.expose() == secret) {
            check.fault(path, format!("is the same key as {}", twin.name));
        }
        keys.push(ApiKey {
            name: name.into(),
            secret: Secret(secret.into()),
            scopes: scopes.into(),
        });
    };
    let http = &settings.http;
    if let Some(secret) = &http.api_key {
        add(check, &["http", "api_key"], "API_KEY", secret.expose(), &[Scope::Admin]);
    }
    for (name, key) in &settings.keys {
        if !is_plain_name(name) {
            check.fault(&["keys", name], "must be named by 1 to 64 letters, digits, _ and -");
        }
        if key.scopes.is_empty() {
            check.fault(
                &["keys", name, "scopes"],
                "must list some of ingest, records, read and admin",
            );
        }
        match check.secret(["keys", name, "key"], key.key.as_ref(), key.key_env.as_ref()) {
            Some((setting, secret)) => {
                add(check, &["keys", name, &setting], name, &secret, &key.scopes)
            }
            None => {
                check.fault(&["keys", name, "key_env"], "must name the variable that holds the key")
            }
        }
    }

    let loopback =
        http.host == "localhost" || http.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    if !loopback && http.api_key.is_none() && settings.keys.is_empty() {
        check
            .fault(&["http", "host"], "is not a loopback address, so a key is needed: set API_KEY");
    }
    for origin in &http.allowed_origins {
        let parsed = url::Url::parse(origin).map(|url| url.origin().ascii_serialization());
        if origin == "null" || parsed.as_ref() != Ok(origin) {
            let like = parsed.ok().filter(|parsed| parsed != "null");
            let like = like.as_deref().unwrap_or("https://app.example");
            let detail =
                format!("{origin:?} is not an origin as browsers send it, such as {like:?}");
            check.fault(&["http", "allowed_origins"], detail);
        }
    }
    keys
}
