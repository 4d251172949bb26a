//! The parts of a request's head that several routes read.

use std::{
    borrow::Cow,
    convert::Infallible,
    future::{Ready, ready},
    sync::Arc,
};

use actix_web::{
    FromRequest, HttpRequest,
    dev::Payload,
    http::header::{self, AsHeaderName},
};
use percent_encoding::percent_decode_str;
use utoipa::IntoParams;

use crate::event::{Arrival, Sender};

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
pub struct TraceContext {
    /// The W3C trace context, which is passed on to log lines, facts and webhooks
    #[param(nullable = false)]
    traceparent: Option<String>,
}

impl TraceContext {
    pub fn arrival_from(&self, sender: Arc<Sender>) -> Arrival {
        Arrival::now(self.traceparent.as_deref()).sent_by(Some(sender))
    }
}

impl FromRequest for TraceContext {
    type Error = Infallible;
    type Future = Ready<Result<Self, Infallible>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(Ok(Self { traceparent: header_text(request, "traceparent").map(Into::into) }))
    }
}

pub fn header_text(request: &HttpRequest, name: impl AsHeaderName) -> Option<&str> {
    str::from_utf8(request.headers().get(name)?.as_bytes()).ok()
}

/// The request's media type in lower case, without its parameters.
pub fn media_type(request: &HttpRequest) -> String {
    let content_type = request.headers().get(header::CONTENT_TYPE).map(|value| value.as_bytes());
    let content_type = String::from_utf8_lossy(content_type.unwrap_or_default());
    content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

/// The end of the path, for an id that can be any text. actix's `Path` decodes in two passes, which
/// can turn different ids into the same text. A path that is not UTF-8 never gets this far.
pub fn last_segment(request: &HttpRequest) -> Cow<'_, str> {
    percent_decode_str(request.path().rsplit_once('/').map_or("", |(_, last)| last))
        .decode_utf8_lossy()
}
