//! `PUT` and `DELETE /records/{kind}/{id}`. A write is one entry in the log, which is both the
//! value and its fact, so it needs no broker.

use std::sync::Arc;

use actix_web::http::{Method, StatusCode};

use super::{Ingestion, Stop, Upload, arrival, body};
use crate::{
    config::Scope,
    event::{
        RecordChange, RecordKey, Refusal,
        json::{self, JsonRef},
    },
    http::{
        Access, Answer, Problem, Request, Route,
        records::{Preconditions, RecordView, no_record, record_key},
    },
    storage::RecordWrite,
};

pub(super) fn routes(this: &Arc<Ingestion>) -> Vec<Route> {
    let (path, access) = ("/records/{kind}/{id}", Access::Needs(Scope::Records));
    vec![
        Route::new((Method::PUT, path), access, this, put)
            .summary("Set a record's value")
            .accepts(&["application/json"])
            .answers::<RecordView<'_>>(200),
        Route::new((Method::DELETE, path), access, this, delete)
            .summary("Replace a record with a tombstone")
            .answers::<RecordView<'_>>(200),
    ]
}

async fn put(this: Arc<Ingestion>, mut request: Request) -> Answer {
    let key = record_key(&request, &this.catalog)?;
    let (upload, mut lease) = Upload::receive(&mut request, &this.budget, &this.limits, 1).await?;
    let bytes = loop {
        match upload.decompress(lease.bytes()) {
            Ok(bytes) => break bytes,
            Err(Stop::Refused(problem)) => return Err(problem),
            Err(_) => lease = this.budget.enlarge(lease).await?,
        }
    };
    let text = body::utf8(&bytes)?;
    let value = this.catalog.compact(json::read(&text)?)?;
    this.catalog.check_record(&key.kind, value.view())?;
    write(&this, &request, key, Some(value.view())).await
}

async fn delete(this: Arc<Ingestion>, request: Request) -> Answer {
    write(&this, &request, record_key(&request, &this.catalog)?, None).await
}

async fn write(
    this: &Ingestion,
    request: &Request,
    key: RecordKey,
    value: Option<JsonRef<'_>>,
) -> Answer {
    let preconditions = Preconditions::of(request)?;
    let (change, arrival) = (RecordChange { key, value }, arrival(request));
    let holds = |seq| preconditions.if_match(seq) && preconditions.if_none_match(seq);
    match this
        .appender
        .write_record(&change, &arrival, preconditions.any().then_some(holds))
        .await?
    {
        RecordWrite::Written(seq) => {
            this.metrics.stored.inc();
            Ok(RecordView::new(&change, seq).response())
        }
        RecordWrite::Unchanged(seq) => Ok(RecordView::new(&change, seq).response()),
        RecordWrite::Absent => Err(no_record()),
        RecordWrite::PreconditionFailed => Err(Problem::new(
            StatusCode::PRECONDITION_FAILED,
            "the record is not in the state that If-Match or If-None-Match asks for: read it again",
        )),
        RecordWrite::Refused(cause) => {
            Err(Refusal::invalid("", format!("is refused by the store: {cause}")).into())
        }
    }
}
