//! Who may call: keys and their scopes, and the rules that keep other sites' pages out.

use std::{net::IpAddr, sync::Arc, time::Duration};

use actix_web::{
    dev::RequestHead,
    http::{header, uri::Authority},
};

use super::{Problem, credentials::offered_key};
use crate::{
    config::Scope,
    features::keys::{Access, Keyring},
};

/// Proxies and browsers keep URLs, so a key in one must expire within a day. The extra minute
/// allows for the clock of the node that made it.
const MAX_LIFE_IN_URL: Duration = Duration::from_mins(24 * 60 + 1);

pub(super) struct AccessRules {
    pub keyring: Arc<Keyring>,
    pub allowed_origins: Vec<String>,
}

impl AccessRules {
    /// The `Host` rule stops DNS rebinding, and the `Origin` rule a page that calls us directly.
    pub fn check_site(&self, request: &RequestHead) -> Result<(), Problem> {
        let forbidden = |detail| Err(Problem::forbidden(detail));
        let text = |name| request.headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let host = text(header::HOST);
        // A provider's signature stands in for a key, also when it comes through a tunnel.
        let is_signed = request.uri.path().starts_with("/inbound/");
        if self.keyring.is_open() && !is_signed && !host.is_none_or(is_local) {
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

    /// Call it before [`Self::check_key`], which cannot wait.
    pub async fn catch_up_for(&self, request: &RequestHead) {
        if let Some(offered) = offered_key(request) {
            self.keyring.catch_up_for(&offered.secret).await;
        }
    }

    pub fn check_key(&self, request: &RequestHead, needed: Scope) -> Result<Access, Problem> {
        if self.keyring.is_open() {
            return Ok(Access::default());
        }
        let offered = offered_key(request)
            .ok_or_else(|| Problem::unauthorized("send a key as `Authorization: Bearer KEY`"))?;
        let key = self.keyring.find(&offered.secret)?;
        if offered.is_in_url && key.time_left().is_none_or(|left| left > MAX_LIFE_IN_URL) {
            return Err(Problem::unauthorized(
                "a key in the URL must expire within 24 hours: make one with expiresIn, or send this \
                 one as `Authorization: Bearer KEY`",
            ));
        }
        Access::of(key, needed)
    }
}

fn is_local(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}
