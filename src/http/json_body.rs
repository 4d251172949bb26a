//! The extractor for a small JSON body that may be left out.

use actix_web::{FromRequest, HttpRequest, dev::Payload, web};
use futures_util::{FutureExt, future::LocalBoxFuture};
use serde::de::DeserializeOwned;

use super::Problem;

const MAX_BYTES: usize = 4096;

/// `None` only for an empty body: actix's `Option<Json<T>>` would also give `None` for an invalid
/// one. The Content-Type is ignored, since curl sends a wrong one by default.
pub struct OptionalJson<T>(pub Option<T>);

impl<T: DeserializeOwned> FromRequest for OptionalJson<T> {
    type Error = actix_web::Error;
    type Future = LocalBoxFuture<'static, actix_web::Result<Self>>;

    fn from_request(request: &HttpRequest, payload: &mut Payload) -> Self::Future {
        let payload = web::Payload::from_request(request, payload);
        let read = async {
            let body = payload.await?.to_bytes_limited(MAX_BYTES).await;
            let body = body.map_err(Problem::too_large)?.map_err(Problem::bad_request)?;
            let json = (!body.is_empty()).then(|| serde_json::from_slice(&body));
            Ok(Self(json.transpose().map_err(Problem::bad_request)?))
        };
        read.boxed_local()
    }
}
