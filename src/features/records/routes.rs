//! `/records`.

use std::future::{Ready, ready};

use actix_web::{
    FromRequest, HttpRequest, HttpResponse, delete,
    dev::Payload,
    get,
    http::StatusCode,
    put,
    web::{Data, Path},
};
use serde::Serialize;
use utoipa::ToSchema;
use uuid::Uuid;

use super::{
    Records,
    preconditions::{Preconditions, etag},
    request::{RecordWrite, Request},
};
use crate::{
    event::{
        MAX_SEQ, RecordChange, RecordKey, Refusal, Seq, excerpt,
        json::{self, Json, JsonRef},
    },
    features::keys::Access,
    http::{
        self, Answer, Caller, PagePermit, PageSize, Problem, Query, Routes, TextCursor,
        TraceContext, scope,
        upload::{self, IncomingBody},
    },
};

const MAX_ID_BYTES: usize = 512;

impl Records {
    pub fn add_routes(routes: &mut Routes<'_>) {
        routes.service(put_record).service(get_record).service(delete_record).service(list_records);
    }

    fn check_kind(&self, kind: &str) -> Result<(), Problem> {
        if self.catalog.has_kind(kind) {
            return Ok(());
        }
        Err(Problem::not_found(format!(
            "the kind {0} is not declared. Add the line [records.{0}] to the configuration file",
            json::to_string(&excerpt(kind, 64))
        )))
    }

    async fn write(
        &self,
        key: RecordKey,
        value: Option<Json>,
        preconditions: Preconditions,
        trace: TraceContext,
        access: &Access,
    ) -> Answer {
        let change = RecordChange { key: key.clone(), value: value.as_ref().map(Json::view) };
        let arrival = trace.arrival_from(access.sender());
        if access.is_restricted() && value.is_some() {
            access.check_write(&change.to_entry(&arrival))?;
        }
        access.spend(1)?;
        let request =
            Request { key, value: value.clone(), preconditions, arrival, access: access.clone() };
        match self.writer.write(request).await? {
            RecordWrite::Written(seq) => {
                self.metrics.stored.inc();
                Ok(Record::new(&change, seq).response())
            }
            RecordWrite::Unchanged(seq) => Ok(Record::new(&change, seq).response()),
            RecordWrite::Absent => Err(no_record()),
            RecordWrite::Forbidden => {
                Err(Problem::forbidden("this key's filter does not allow it to write this record"))
            }
            RecordWrite::PreconditionFailed => Err(Problem::new(
                StatusCode::PRECONDITION_FAILED,
                "the record is not in the state that If-Match or If-None-Match asks for: read it again",
            )),
            RecordWrite::Refused(cause) => {
                Err(Refusal::invalid("", format!("is refused by the store: {cause}")).into())
            }
        }
    }
}

impl FromRequest for RecordKey {
    type Error = Problem;
    type Future = Ready<Result<Self, Problem>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(match http::last_segment(request) {
            id if id.len() <= MAX_ID_BYTES && !id.contains(char::is_control) => {
                Ok(Self { kind: request.match_info().query("kind").into(), id: id.into() })
            }
            _ => Err(Problem::bad_request(format!(
                "a record's id must be at most {MAX_ID_BYTES} bytes, with no control characters"
            ))),
        })
    }
}

#[derive(Serialize, ToSchema)]
struct Record<'a> {
    kind: &'a str,
    id: &'a str,
    #[schema(value_type = Value)]
    value: Option<Json>,
    /// The seq of the entry that set the value, which is also the ETag.
    #[schema(value_type = u64)]
    seq: Seq,
}

impl<'a> Record<'a> {
    fn new(change: &'a RecordChange<'_>, seq: Seq) -> Self {
        let RecordKey { kind, id } = &change.key;
        Self { kind, id, value: change.value.map(JsonRef::to_owned), seq }
    }

    fn response(&self) -> HttpResponse {
        HttpResponse::Ok().insert_header(etag(self.seq)).json(self)
    }
}

fn no_record() -> Problem {
    Problem::not_found("there is no such record")
}

/// Set a record's value
#[utoipa::path(
    tag = "records",
    security(("key" = ["records"])),
    params(RecordKey, Preconditions, TraceContext),
    request_body(content = Value, description = "Any JSON value but null"),
    responses((status = 200, description = "The record", body = Record, headers(("ETag" = String)))),
)]
#[put("/records/{kind}/{id}")]
async fn put_record(
    caller: Caller<scope::Records>,
    key: RecordKey,
    preconditions: Preconditions,
    trace: TraceContext,
    body: IncomingBody,
    records: Data<Records>,
) -> Answer {
    records.check_kind(&key.kind)?;
    let (upload, mut permit) = body.receive(&records.budget, 1).await?;
    let bytes = loop {
        match upload.decompress(permit.bytes())? {
            Some(bytes) => break bytes,
            None => permit = records.budget.enlarge(permit).await?,
        }
    };
    let text = upload::utf8(&bytes)?;
    let value = records.catalog.compact(json::read(&text)?)?;
    records.catalog.check_record(&key.kind, value.view())?;
    records.write(key, Some(value.view().to_owned()), preconditions, trace, &caller).await
}

/// Replace a record with a tombstone
#[utoipa::path(
    tag = "records",
    security(("key" = ["records"])),
    params(RecordKey, Preconditions, TraceContext),
    responses((status = 200, description = "The tombstone", body = Record, headers(("ETag" = String)))),
)]
#[delete("/records/{kind}/{id}")]
async fn delete_record(
    caller: Caller<scope::Records>,
    key: RecordKey,
    preconditions: Preconditions,
    trace: TraceContext,
    records: Data<Records>,
) -> Answer {
    records.check_kind(&key.kind)?;
    records.write(key, None, preconditions, trace, &caller).await
}

/// A record's value
#[utoipa::path(
    tag = "records",
    security(("key" = ["read"])),
    params(RecordKey, Preconditions),
    responses(
        (status = 200, description = "The record", body = Record, headers(("ETag" = String))),
        (status = 304, description = "It matches If-None-Match", headers(("ETag" = String))),
    ),
)]
#[get("/records/{kind}/{id}")]
async fn get_record(
    caller: Caller<scope::Read>,
    key: RecordKey,
    preconditions: Preconditions,
    _: PagePermit,
    records: Data<Records>,
) -> Answer {
    records.check_kind(&key.kind)?;
    let entry = records.store.record(&key, MAX_SEQ).await?;
    let entry = entry.filter(|entry| caller.may_see(entry)).ok_or_else(no_record)?;
    let change =
        entry.record_change().filter(|change| change.value.is_some()).ok_or_else(no_record)?;
    let seq = entry.seq();
    if !preconditions.if_match(Some(seq)) {
        let detail = format!("the record is at seq {seq}");
        return Err(Problem::new(StatusCode::PRECONDITION_FAILED, detail));
    }
    if !preconditions.if_none_match(Some(seq)) {
        return Ok(HttpResponse::NotModified().insert_header(etag(seq)).finish());
    }
    Ok(Record::new(&change, seq).response())
}

#[derive(Serialize, ToSchema)]
struct RecordPage<'a> {
    data: Vec<Record<'a>>,
    #[schema(required)]
    next: Option<&'a str>,
    /// The page shows the records as of this seq.
    #[schema(value_type = u64)]
    seq: Seq,
    log: Uuid,
}

/// List the records of a kind, by id
#[utoipa::path(
    tag = "records",
    security(("key" = ["read"])),
    params(("kind" = String, Path), TextCursor, PageSize),
    responses((status = 200, description = "A page", body = RecordPage)),
)]
#[get("/records/{kind}")]
async fn list_records(
    caller: Caller<scope::Read>,
    kind: Path<String>,
    Query(TextCursor { after }): Query<TextCursor>,
    Query(PageSize { limit }): Query<PageSize>,
    _: PagePermit,
    records: Data<Records>,
) -> Answer {
    records.check_kind(&kind)?;
    // Two reads can see different moments, so the head comes first and bounds the rest.
    let seq = records.tail.fresh_head().await?;
    let (entries, has_more) = records.live_records(&kind, after, seq, limit, &caller).await?;
    let changes: Vec<_> =
        entries.iter().filter_map(|entry| Some((entry.record_change()?, entry.seq()))).collect();
    http::ok(&RecordPage {
        data: changes.iter().map(|(change, seq)| Record::new(change, *seq)).collect(),
        next: changes.last().filter(|_| has_more).map(|(last, _)| last.key.id.as_str()),
        seq,
        log: records.tail.log(),
    })
}
