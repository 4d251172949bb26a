//! `POST /logs` and `POST /v1/logs`, for loggers and log shippers.

use actix_web::{HttpRequest, HttpResponse, http::StatusCode, post, web::Data};
use garde::Validate;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    Ingestion, Logs, MemberOverrides, ParsedBatch,
    formats::Otlp,
    request::{Idempotency, Wait},
    wait::Placements,
};
use crate::{
    event::{Refusal, Seq, excerpt, json},
    http::{
        self, Answer, Caller, Problem, Query, Shutdown, TraceContext, media_type, scope,
        upload::IncomingBody,
    },
};

/// Keeps a response under 2 KiB, headers included. Fluent Bit treats a response above 4 KiB as a
/// failure, and resends the request forever.
const MAX_RESPONSE_BYTES: usize = 1500;
const MAX_LISTED: usize = 5;

#[derive(Deserialize, Validate, IntoParams)]
#[into_params(parameter_in = Query)]
struct LogMapping {
    /// A name for the sender
    #[garde(skip)]
    source: Option<String>,
    /// The name or dotted path of the member that holds the time, of at most 200 bytes
    #[garde(length(max = 200))]
    time: Option<String>,
    /// The name or dotted path of the member that holds the level, of at most 200 bytes
    #[garde(length(max = 200))]
    level: Option<String>,
    /// The name or dotted path of the member that holds the message, of at most 200 bytes
    #[garde(length(max = 200))]
    body: Option<String>,
}

#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes the request")]
enum LogRecords {
    One(LogRecord),
    Batch(Vec<LogRecord>),
}

/// Any object that a logger writes.
#[derive(ToSchema)]
#[schema(value_type = Object)]
struct LogRecord(());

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

/// Send log records as any JSON objects
///
/// The body may also be JSON lines, and may be compressed with gzip, deflate or zstd.
#[utoipa::path(
    tag = "logs",
    security(("key" = ["ingest"])),
    params(LogMapping, Wait, Idempotency, TraceContext),
    request_body = LogRecords,
    responses(
        (status = 200, description = "Kept, and with `wait` also stored in the log", body = LogsReceipt),
        (status = 202, description = "Kept, and the wait ran out", body = LogsReceipt),
    ),
)]
#[post("/logs")]
pub(super) async fn send_logs(
    caller: Caller<scope::Ingest>,
    Query(mapping): Query<LogMapping>,
    Query(Wait { wait }): Query<Wait>,
    idempotency: Idempotency,
    trace: TraceContext,
    request: HttpRequest,
    body: IncomingBody,
    ingestion: Data<Ingestion>,
    shutdown: Data<Shutdown>,
) -> Answer {
    check_is_json(&request)?;
    let overrides =
        MemberOverrides { time: mapping.time, level: mapping.level, body: mapping.body };
    let format = Logs::new(mapping.source, &overrides);
    let (batch, _permit) = ingestion
        .accept(body, idempotency, trace.arrival_from(caller.sender()), &caller, format, wait)
        .await?;
    let placements = if wait {
        ingestion.wait_for(&batch.drafts, &caller, &shutdown.stopping).await
    } else {
        Some(Placements::new())
    };
    // Winston logs a warning for any status but 200, so 202 is used only when a wait times out.
    let status = if placements.is_some() { StatusCode::OK } else { StatusCode::ACCEPTED };
    Ok(http::json(status, &receipt(&batch, &placements.unwrap_or_default())))
}

/// Rejects the binary formats that shippers may be configured to send, and says what to use
/// instead.
fn check_is_json(request: &HttpRequest) -> Result<(), Problem> {
    let detail = match media_type(request) {
        name if name.ends_with("msgpack") => {
            "MessagePack is not read: set `format json_lines` in Fluent Bit's http output"
        }
        name if name.ends_with("protobuf") => {
            "protobuf is not read here: send OTLP logs to /v1/logs"
        }
        _ => return Ok(()),
    };
    Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, detail))
}

fn receipt(batch: &ParsedBatch, placements: &Placements) -> LogsReceipt {
    let conflicts =
        placements.iter().filter_map(|(index, placement)| Some((*index, placement.conflict()?)));
    let rejected_count = batch.rejected.len() + conflicts.clone().count();
    let rejected = (batch.rejected.iter().map(|rejected| (rejected.index, rejected.to_string())))
        .chain(
            conflicts.map(|(index, conflict)| (index, Refusal::from(vec![conflict]).to_string())),
        )
        .map(|(index, error)| LogRejection { index, error: excerpt(&error, 200).into() });
    let unparsed = [
        ("got the time of arrival", &batch.unparsed_times),
        ("got no level", &batch.unparsed_levels),
    ];
    let warnings = unparsed.into_iter().filter_map(|(outcome, unparsed)| {
        let (count, all) = (unparsed.unreadable, batch.ids.len());
        Some(format!("{count} of {all} records {outcome}: {}", unparsed.example.as_ref()?))
    });
    let seqs = placements.values().filter_map(|placement| placement.seq());
    let mut receipt = LogsReceipt {
        accepted: batch.ids.len() - rejected_count,
        rejected_count,
        rejected: rejected.take(MAX_LISTED).collect(),
        warnings: warnings.collect(),
        first_seq: seqs.clone().min(),
        last_seq: seqs.max(),
    };
    while json::to_string(&receipt).len() > MAX_RESPONSE_BYTES && receipt.rejected.pop().is_some() {
    }
    receipt
}

/// Send logs over OTLP/HTTP
///
/// The body is an `ExportLogsServiceRequest`. It may also be `application/x-protobuf`, and is then
/// answered in protobuf.
#[utoipa::path(
    tag = "logs",
    security(("key" = ["ingest"])),
    params(Idempotency, TraceContext),
    request_body = Object,
    responses(
        (status = 200, description = "An `ExportLogsServiceResponse`", body = Object),
        (status = 400, description = "A `google.rpc.Status`, for bad data", body = Object),
        (status = "default", description = "A `google.rpc.Status`", body = Object),
    ),
)]
#[post("/v1/logs")]
pub(super) async fn send_otlp_logs(
    caller: Caller<scope::Ingest>,
    idempotency: Idempotency,
    trace: TraceContext,
    request: HttpRequest,
    body: IncomingBody,
    ingestion: Data<Ingestion>,
) -> Answer {
    let format = Otlp::of(&request);
    let (batch, _permit) = ingestion
        .accept(body, idempotency, trace.arrival_from(caller.sender()), &caller, format, false)
        .await?;
    Ok(format.success(&batch))
}

/// Builds the error response for these two paths: always shortened, and in OTLP's own format for
/// `/v1/logs`.
pub fn write_error(request: &HttpRequest, problem: &Problem) -> Option<HttpResponse> {
    let shortened = || problem.clone().shortened(MAX_RESPONSE_BYTES);
    match request.path() {
        "/logs" => Some(shortened().response()),
        "/v1/logs" => Some(Otlp::of(request).failure(shortened())),
        _ => None,
    }
}
