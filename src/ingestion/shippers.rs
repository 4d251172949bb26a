//! `POST /logs` and `POST /v1/logs`, for loggers and log shippers.

use std::sync::Arc;

use actix_web::{
    HttpRequest, HttpResponse,
    http::{Method, StatusCode},
};
use serde::Serialize;
use utoipa::ToSchema;

use super::{
    Ingestion, Logs, Named, Taken,
    body::media_type,
    events::{WAIT, conflict},
    formats::Otlp,
    wait::Places,
};
use crate::{
    config::Scope,
    event::{Refusal, Seq, excerpt, json},
    http::{self, Access, Answer, Param, Problem, Request, Route},
};

const SOURCE: Param = Param::new("source", "string", "a name for the sender");
const MEMBER: &str = "a member's name or dotted path, of at most 200 bytes";
const TIME: Param = Param::new("time", "string", MEMBER);
const LEVEL: Param = Param::new("level", "string", MEMBER);
const BODY: Param = Param::new("body", "string", MEMBER);
const OTLP_TYPES: &[&str] = &["application/x-protobuf", "application/json"];

/// With its headers an answer stays under 2 KiB. Fluent Bit takes one above 4 KiB for a failure,
/// and sends the request again for ever.
const MOST_ANSWER_BYTES: usize = 1500;
const MOST_LISTED: usize = 5;

pub(super) fn routes(this: &Arc<Ingestion>) -> Vec<Route> {
    let access = Access::Needs(Scope::Ingest);
    vec![
        Route::new((Method::POST, "/logs"), access, this, plain)
            .summary("Send log records as any JSON objects")
            .params(&[SOURCE, TIME, LEVEL, BODY, WAIT])
            .accepts(&["application/json", "application/x-ndjson"])
            .answers::<LogsReceipt>(200)
            .answers::<LogsReceipt>(202)
            .refuses_with(|_, problem| problem.shortened(MOST_ANSWER_BYTES).response()),
        Route::new((Method::POST, "/v1/logs"), access, this, otlp)
            .summary("Send logs over OTLP/HTTP")
            .accepts(OTLP_TYPES)
            .answers_with(200, OTLP_TYPES)
            .answers_with(400, OTLP_TYPES)
            .refuses_with(otlp_failure),
    ]
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct LogsReceipt {
    accepted: usize,
    rejected_count: usize,
    /// The first few. All are kept as dead letters.
    rejected: Vec<LogRejection>,
    /// Tells of times and levels that could not be read.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u64>)]
    first_seq: Option<Seq>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u64>)]
    last_seq: Option<Seq>,
}

#[derive(Serialize, ToSchema)]
struct LogRejection {
    index: usize,
    error: String,
}

async fn plain(this: Arc<Ingestion>, mut request: Request) -> Answer {
    let unread = |detail| Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, detail));
    match media_type(&request.http) {
        name if name.ends_with("msgpack") => {
            return unread(
                "MessagePack is not read: set `format json_lines` in Fluent Bit's http output",
            );
        }
        name if name.ends_with("protobuf") => {
            return unread("protobuf is not read here: send OTLP logs to /v1/logs");
        }
        _ => {}
    }
    let member = |param| request.query.read(param, |path| (path.len() <= 200).then(|| path.into()));
    let named = Named { time: member(TIME)?, level: member(LEVEL)?, body: member(BODY)? };
    let format = Logs::new(request.query.get(SOURCE)?, &named);
    let wait = request.query.get(WAIT)?.unwrap_or(false);

    let (taken, _lease) = this.accept(&mut request, format, wait).await?;
    let places = match wait {
        true => this.wait_for(&taken.drafts, &request.stopping).await,
        false => Some(Places::new()),
    };
    // Winston warns of any status but 200, so only a wait that ran out gets another.
    let status = if places.is_some() { StatusCode::OK } else { StatusCode::ACCEPTED };
    Ok(http::json(status, &receipt(&taken, &places.unwrap_or_default())))
}

fn receipt(taken: &Taken, places: &Places) -> LogsReceipt {
    let conflicts = places.iter().filter_map(|(index, place)| Some((*index, place.err()?)));
    let rejected_count = taken.rejected.len() + conflicts.clone().count();
    let rejected = (taken.rejected.iter().map(|rejected| (rejected.index, rejected.to_string())))
        .chain(
            conflicts.map(|(index, seq)| (index, Refusal::from(vec![conflict(seq)]).to_string())),
        )
        .map(|(index, error)| LogRejection { index, error: excerpt(&error, 200).into() });
    let unread =
        [("got the time of arrival", &taken.unread_times), ("got no level", &taken.unread_levels)];
    let warnings = unread.into_iter().filter_map(|(outcome, unread)| {
        let (count, all) = (unread.unreadable, taken.ids.len());
        Some(format!("{count} of {all} records {outcome}: {}", unread.example.as_ref()?))
    });
    let seqs = places.values().filter_map(|place| place.ok());
    let mut receipt = LogsReceipt {
        accepted: taken.ids.len() - rejected_count,
        rejected_count,
        rejected: rejected.take(MOST_LISTED).collect(),
        warnings: warnings.collect(),
        first_seq: seqs.clone().min(),
        last_seq: seqs.max(),
    };
    while json::to_string(&receipt).len() > MOST_ANSWER_BYTES && receipt.rejected.pop().is_some() {}
    receipt
}

async fn otlp(this: Arc<Ingestion>, mut request: Request) -> Answer {
    let format = Otlp::of(&request.http);
    let (taken, _lease) = this.accept(&mut request, format, false).await?;
    Ok(format.success(&taken))
}

fn otlp_failure(request: &HttpRequest, problem: Problem) -> HttpResponse {
    Otlp::of(request).failure(problem.shortened(MOST_ANSWER_BYTES))
}
