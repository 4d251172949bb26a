//! `POST /events`.

use actix_web::{HttpRequest, HttpResponse, http::StatusCode, options, post, web::Data};
use serde::Serialize;
use utoipa::ToSchema;
use uuid::Uuid;

use super::{
    Ingestion, ParsedBatch,
    batch::listed_count,
    formats::{Events, handshake},
    request::{Idempotency, Wait},
    wait::{Placement, Placements},
};
use crate::{
    event::{Seq, Violation},
    http::{
        self, Answer, Caller, Problem, Query, Shutdown, TraceContext, scope, upload::IncomingBody,
    },
};

/// An event as it is sent. Any further members are kept as its attributes.
// The body is read by `Catalog::validate`, which keeps a payload's text as it is.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the request")]
struct NewEvent {
    /// Makes a repeat of the event a duplicate. Unless it is a UUID, it is unique within the source.
    #[schema(nullable = false)]
    id: Option<EventId>,
    /// When it happened. By default, when it arrived.
    #[schema(format = DateTime, nullable = false)]
    timestamp: Option<String>,
    /// By default, the name of the key, or `http`.
    #[schema(nullable = false)]
    source: Option<String>,
    r#type: String,
    #[schema(value_type = Object, required = false)]
    payload: (),
}

#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes the request")]
enum EventId {
    Text(String),
    Integer(i64),
}

#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes the request")]
enum NewEvents {
    One(NewEvent),
    Batch(Vec<NewEvent>),
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Receipt {
    One(EventReceipt),
    Batch(BatchReceipt),
}

#[derive(Serialize, ToSchema)]
struct EventReceipt {
    id: Uuid,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u64>)]
    seq: Option<Seq>,
}

#[derive(Serialize, ToSchema)]
struct BatchReceipt {
    accepted: usize,
    /// In input order, with null for the rejected.
    ids: Vec<Option<Uuid>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Option<u64>>>)]
    seqs: Option<Vec<Option<Seq>>>,
    /// The first of them. All are kept as dead letters.
    rejected: Vec<Rejection>,
}

#[derive(Serialize, ToSchema)]
struct Rejection {
    index: usize,
    errors: Vec<Violation>,
}

/// Send one event or many
///
/// The body may also be JSON lines, or CloudEvents in any of their HTTP modes, and may be compressed
/// with gzip, deflate or zstd.
#[utoipa::path(
    tag = "events",
    security(("key" = ["ingest"])),
    params(Wait, Idempotency, TraceContext),
    request_body = NewEvents,
    responses(
        (status = 200, description = "Stored in the log", body = Receipt),
        (status = 202, description = "Kept", body = Receipt),
    ),
)]
#[post("/events")]
pub(super) async fn send_events(
    caller: Caller<scope::Ingest>,
    Query(Wait { wait }): Query<Wait>,
    idempotency: Idempotency,
    trace: TraceContext,
    format: Events,
    body: IncomingBody,
    ingestion: Data<Ingestion>,
    shutdown: Data<Shutdown>,
) -> Answer {
    let (batch, _permit) = ingestion
        .accept(body, idempotency, trace.arrival_from(caller.sender()), &caller, format, wait)
        .await?;
    let placements = if wait {
        ingestion.wait_for(&batch.drafts, &caller, &shutdown.stopping).await
    } else {
        None
    };
    let status = if placements.is_some() { StatusCode::OK } else { StatusCode::ACCEPTED };
    Ok(http::json(status, &receipt(batch, placements)?))
}

/// The handshake of CloudEvents webhooks
#[utoipa::path(
    tag = "events",
    params(("WebHook-Request-Origin" = Option<String>, Header, nullable = false, description = "The sender's DNS name")),
    responses((status = 200, description = "Deliveries are welcome, and still need a key")),
)]
#[options("/events")]
pub(super) async fn allow_cloudevents(request: HttpRequest) -> HttpResponse {
    handshake(&request)
}

fn receipt(batch: ParsedBatch, placements: Option<Placements>) -> Result<Receipt, Problem> {
    let ParsedBatch { is_batch, mut ids, rejected, .. } = batch;
    let placement = |index| placements.as_ref()?.get(&index).copied();
    if let (false, &[Some(id)]) = (is_batch, ids.as_slice()) {
        if let Some(violation) = placement(0).and_then(Placement::conflict) {
            let mut problem =
                Problem::new(StatusCode::CONFLICT, format!("the id {}", violation.detail));
            problem.errors.push(violation);
            return Err(problem);
        }
        let seq = placement(0).and_then(Placement::seq);
        return Ok(Receipt::One(EventReceipt { id, seq }));
    }

    let invalid =
        rejected.into_iter().map(|r| Rejection { index: r.index, errors: r.refusal.violations });
    let mut rejected: Vec<_> = invalid.collect();
    for (index, id) in ids.iter_mut().enumerate() {
        if let Some(violation) = placement(index).and_then(Placement::conflict) {
            *id = None;
            rejected.push(Rejection { index, errors: vec![violation] });
        }
    }
    rejected.sort_by_key(|rejection| rejection.index);
    let seqs =
        placements.is_some().then(|| (0..ids.len()).map(|index| placement(index)?.seq()).collect());
    let accepted = ids.len() - rejected.len();
    rejected.truncate(listed_count(rejected.iter().map(|rejection| &*rejection.errors)));
    Ok(Receipt::Batch(BatchReceipt { accepted, ids, seqs, rejected }))
}
