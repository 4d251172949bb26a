//! `POST /logs` and `POST /v1/logs`, for log shippers.

use std::sync::Arc;

use actix_web::http::{Method, StatusCode};

use super::{
    Ingestion,
    body::media_type,
    events::{Receipt, receipt},
    formats::{Otlp, PlainLogs},
};
use crate::{
    config::Scope,
    http::{self, Access, Answer, Param, Problem, Request, Route},
};

const SOURCE: Param = Param::new("source", "string", "a name for the sender");
const OTLP_TYPES: &[&str] = &["application/x-protobuf", "application/json"];

pub(super) fn routes(this: &Arc<Ingestion>) -> Vec<Route> {
    let access = Access::Needs(Scope::Ingest);
    vec![
        Route::new((Method::POST, "/logs"), access, this, plain)
            .summary("Send log records as any JSON objects")
            .params(&[SOURCE])
            .accepts(&["application/json", "application/x-ndjson"])
            .answers::<Receipt>(202),
        Route::new((Method::POST, "/v1/logs"), access, this, otlp)
            .summary("Send logs over OTLP/HTTP")
            .accepts(OTLP_TYPES)
            .answers_with(200, OTLP_TYPES)
            .answers_with(400, OTLP_TYPES),
    ]
}

async fn plain(this: Arc<Ingestion>, mut request: Request) -> Answer {
    if media_type(&request).ends_with("msgpack") {
        let detail = "MessagePack is not read: set `format json` in Fluent Bit's http output";
        return Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, detail));
    }
    let source = request.query.get(SOURCE)?.unwrap_or_else(|| "logs".into());
    let (taken, _lease) = this.accept(&mut request, PlainLogs { source }, false).await?;
    Ok(http::json(StatusCode::ACCEPTED, &receipt(taken, None)?))
}

async fn otlp(this: Arc<Ingestion>, mut request: Request) -> Answer {
    let format = Otlp::of(&request);
    Ok(match this.accept(&mut request, format, false).await {
        Ok((taken, _lease)) => format.success(&taken),
        Err(problem) => format.failure(problem),
    })
}
