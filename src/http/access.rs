//! Who may call: keys and their scopes, and the rules that keep other sites' pages out.

use std::{net::IpAddr, sync::Arc};

use actix_web::{
    dev::RequestHead,
    http::{StatusCode, header, uri::Authority},
};
use aws_lc_rs::{
    constant_time::verify_slices_are_equal,
    digest::{Digest, SHA256, digest},
};
use secrecy::ExposeSecret;

use super::Problem;
use crate::config::{ApiKey, Scope};

/// A browser cannot set a header on a WebSocket, so it offers this subprotocol and `key.KEY`.
pub const WEBSOCKET_PROTOCOL: &str = "throughline";

pub(super) struct AccessRules {
    /// Digests are compared, so that timing reveals nothing about a key, not even its length.
    keys: Vec<(Digest, Arc<ApiKey>)>,
    pub allowed_origins: Vec<String>,
}

impl AccessRules {
    pub fn new(keys: &[ApiKey], allowed_origins: Vec<String>) -> Self {
        let digested = |key: &ApiKey| digest(&SHA256, key.secret.expose_secret().as_bytes());
        Self {
            keys: keys.iter().map(|key| (digested(key), Arc::new(key.clone()))).collect(),
            allowed_origins,
        }
    }

    /// The `Host` rule stops DNS rebinding, and the `Origin` rule a page that calls us directly.
    pub fn check_site(&self, request: &RequestHead) -> Result<(), Problem> {
        let forbidden = |detail| Err(Problem::new(StatusCode::FORBIDDEN, detail));
        let text = |name| request.headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let host = text(header::HOST);
        if self.keys.is_empty() && !host.is_none_or(is_local) {
            return forbidden("with no key configured, only a local Host is served: set API_KEY");
        }
        let Some(origin) = text(header::ORIGIN) else { return Ok(()) };
        // The scheme is not compared, since a proxy in front of us may terminate TLS.
        let authority = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
        let ours =
            authority.zip(host).is_some_and(|(origin, host)| origin.eq_ignore_ascii_case(host));
        // A sender of CloudEvents webhooks gives its bare DNS name, which a browser never does.
        let is_webhook = origin.contains('.') && !origin.contains([':', '/']);
        if ours || is_webhook || self.allowed_origins.iter().any(|allowed| allowed == origin) {
            Ok(())
        } else {
            forbidden("this Origin is not in http.allowed_origins")
        }
    }

    /// Returns the request's key, or `None` if this node has none.
    pub fn check_key(
        &self,
        request: &RequestHead,
        needed: Scope,
    ) -> Result<Option<Arc<ApiKey>>, Problem> {
        if self.keys.is_empty() {
            return Ok(None);
        }
        let unauthorized = |detail| Problem::new(StatusCode::UNAUTHORIZED, detail);
        let offered = offered_key(request)
            .ok_or_else(|| unauthorized("send a key as `Authorization: Bearer KEY`"))?;
        let offered = digest(&SHA256, offered.as_bytes());
        let matching = self.keys.iter().fold(None, |found, (known, key)| {
            verify_slices_are_equal(known.as_ref(), offered.as_ref()).ok().map(|()| key).or(found)
        });
        let key = matching.ok_or_else(|| unauthorized("this key is not known"))?;
        if key.scopes.contains(&needed) || key.scopes.contains(&Scope::Admin) {
            return Ok(Some(key.clone()));
        }
        let detail = format!("this key lacks the scope {}", needed.as_str());
        Err(Problem::new(StatusCode::FORBIDDEN, detail))
    }
}

fn offered_key(request: &RequestHead) -> Option<&str> {
    let bearer = request.headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.to_str().ok()?.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then_some(key.trim())
    });
    bearer.or_else(|| {
        let lists = request.headers.get_all(header::SEC_WEBSOCKET_PROTOCOL);
        let mut protocols =
            lists.filter_map(|list| list.to_str().ok()).flat_map(|list| list.split(','));
        protocols.find_map(|protocol| protocol.trim().strip_prefix("key."))
    })
}

fn is_local(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}
