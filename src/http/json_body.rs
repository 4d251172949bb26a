//! The extractor for a small JSON body.

use actix_web::{FromRequest, HttpRequest, dev::Payload, web};
use futures_util::{FutureExt, future::LocalBoxFuture};
use serde::de::DeserializeOwned;

use super::{Problem, upload};
use crate::event::{Refusal, Violation, excerpt, json};

const MAX_BYTES: usize = 64 << 10;

/// As actix's own, but it points at the member that is wrong, and ignores the Content-Type, since
/// curl sends a wrong one by default. An empty body is read as `null`, so `JsonBody<Option<T>>` is a
/// body that may be left out, and is still refused if it is wrong.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned> FromRequest for JsonBody<T> {
    type Error = actix_web::Error;
    type Future = LocalBoxFuture<'static, actix_web::Result<Self>>;

    fn from_request(request: &HttpRequest, payload: &mut Payload) -> Self::Future {
        let payload = web::Payload::from_request(request, payload);
        let read = async {
            let body = payload.await?.to_bytes_limited(MAX_BYTES).await;
            let too_large =
                |_| Problem::too_large(format!("the body is past the limit of {MAX_BYTES} bytes"));
            Ok(Self(parse(&body.map_err(too_large)?.map_err(Problem::bad_request)?)?))
        };
        read.boxed_local()
    }
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Problem> {
    let text = upload::utf8(body)?;
    let value = json::read(if text.trim_ascii().is_empty() { b"null" } else { &text })?;
    serde_path_to_error::deserialize(value).map_err(|error| {
        let pointer: String = error
            .path()
            .iter()
            .map(|name| Violation::at_member(&name.to_string(), "").pointer)
            .collect();
        Refusal::invalid(
            &pointer,
            format!("is wrong: {}", excerpt(&error.inner().to_string(), 200)),
        )
        .into()
    })
}
