//! Headers that several routes read.

use std::{
    convert::Infallible,
    future::{Ready, ready},
};

use actix_web::{
    FromRequest, HttpRequest,
    dev::Payload,
    http::header::{self, AsHeaderName},
};
use utoipa::IntoParams;

use crate::event::Arrival;

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
pub struct TraceContext {
    /// The W3C trace context, which is passed on to log lines, facts and webhooks
    #[param(nullable = false)]
    traceparent: Option<String>,
}

impl TraceContext {
    pub fn arrival_now(&self) -> Arrival {
        Arrival::now(self.traceparent.as_deref())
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
