//! The request parameters that the ingestion routes share.

use std::{
    convert::Infallible,
    future::{Ready, ready},
};

use actix_web::{FromRequest, HttpRequest, dev::Payload, http::header::HeaderValue};
use garde::Validate;
use serde::Deserialize;
use utoipa::IntoParams;

#[derive(Default, IntoParams)]
#[into_params(parameter_in = Header)]
pub(super) struct Idempotency {
    /// Makes a repeat of this request store nothing twice, also where its events have no ids
    #[param(rename = "Idempotency-Key", value_type = Option<String>, nullable = false)]
    key: Option<HeaderValue>,
}

impl Idempotency {
    pub fn key(&self) -> Option<&[u8]> {
        self.key.as_ref().map(HeaderValue::as_bytes).filter(|key| !key.is_empty())
    }
}

impl FromRequest for Idempotency {
    type Error = Infallible;
    type Future = Ready<Result<Self, Infallible>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(Ok(Self { key: request.headers().get("idempotency-key").cloned() }))
    }
}

#[derive(Deserialize, Validate, IntoParams)]
#[garde(allow_unvalidated)]
#[into_params(parameter_in = Query)]
pub(super) struct Wait {
    /// True, to be answered once the events are stored, or false
    #[serde(default)]
    pub wait: bool,
}
