//! The places in a request where a key can be.

use std::borrow::Cow;

use actix_web::{dev::RequestHead, http::header};
use base64::{Engine, prelude::BASE64_STANDARD};
use url::form_urlencoded;

/// A browser cannot set a header on a WebSocket, so it offers this subprotocol and `key.KEY`.
pub const WEBSOCKET_PROTOCOL: &str = "throughline";
/// For `EventSource` and `sendBeacon`, which cannot set a header at all.
pub(super) const KEY_PARAMETER: &str = "key";

pub(super) struct OfferedKey<'a> {
    pub secret: Cow<'a, str>,
    pub is_in_url: bool,
}

/// Basic comes last, since a browser also sends it when it is meant for a proxy in front of us.
pub(super) fn offered_key(request: &RequestHead) -> Option<OfferedKey<'_>> {
    let in_header = |secret| OfferedKey { secret, is_in_url: false };
    let token = authorization(request, "bearer").or_else(|| subprotocol(request));
    (token.map(Cow::from).map(in_header))
        .or_else(|| Some(OfferedKey { secret: parameter(request)?, is_in_url: true }))
        .or_else(|| password(request).map(Cow::from).map(in_header))
}

fn authorization<'r>(request: &'r RequestHead, scheme: &str) -> Option<&'r str> {
    let header = request.headers.get(header::AUTHORIZATION)?.to_str().ok()?;
    let (given, value) = header.split_once(' ')?;
    given.eq_ignore_ascii_case(scheme).then_some(value.trim())
}

fn password(request: &RequestHead) -> Option<String> {
    let pair = BASE64_STANDARD.decode(authorization(request, "basic")?).ok()?;
    // A key has no colon, so this also holds for a user name that has one.
    String::from_utf8(pair.rsplit(|byte| *byte == b':').next()?.to_vec()).ok()
}

fn subprotocol(request: &RequestHead) -> Option<&str> {
    let lists = request.headers.get_all(header::SEC_WEBSOCKET_PROTOCOL);
    let mut protocols =
        lists.filter_map(|list| list.to_str().ok()).flat_map(|list| list.split(','));
    protocols.find_map(|protocol| protocol.trim().strip_prefix("key."))
}

fn parameter(request: &RequestHead) -> Option<Cow<'_, str>> {
    let mut pairs = form_urlencoded::parse(request.uri.query()?.as_bytes());
    pairs.find(|(name, _)| name == KEY_PARAMETER).map(|(_, secret)| secret)
}
