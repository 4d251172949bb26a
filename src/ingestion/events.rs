//! `POST /events`.

use std::sync::Arc;

use actix_web::http::{Method, StatusCode};
use serde::Serialize;
use utoipa::ToSchema;
use uuid::Uuid;

use super::{
    Ingestion, Taken,
    formats::{Events, handshake},
    taken::listed_count,
    wait::Places,
};
use crate::{
    config::Scope,
    event::{Seq, Violation},
    http::{self, Access, Answer, Param, Problem, Request, Route},
};

pub(super) const WAIT: Param =
    Param::new("wait", "boolean", "true, to be answered once the events are stored, or false");

pub(super) fn routes(this: &Arc<Ingestion>) -> Vec<Route> {
    let post = Route::new((Method::POST, "/events"), Access::Needs(Scope::Ingest), this, post)
        .summary("Send one event, an array, JSON lines or CloudEvents")
        .params(&[WAIT])
        .accepts(&[
            "application/json",
            "application/x-ndjson",
            "application/cloudevents+json",
            "application/cloudevents-batch+json",
        ])
        .answers::<Receipt>(200)
        .answers::<Receipt>(202);
    let options = Route::new((Method::OPTIONS, "/events"), Access::Public, this, options)
        .summary("The handshake of CloudEvents webhooks")
        .answers_with(200, &[]);
    vec![post, options]
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Receipt {
    One {
        id: Uuid,
        #[serde(skip_serializing_if = "Option::is_none")]
        #[schema(value_type = Option<u64>)]
        seq: Option<Seq>,
    },
    Batch {
        accepted: usize,
        /// In input order, with null for the rejected.
        ids: Vec<Option<Uuid>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        #[schema(value_type = Option<Vec<Option<u64>>>)]
        seqs: Option<Vec<Option<Seq>>>,
        /// The first of them. All are kept as dead letters.
        rejected: Vec<Rejection>,
    },
}

#[derive(Serialize, ToSchema)]
struct Rejection {
    index: usize,
    errors: Vec<Violation>,
}

async fn post(this: Arc<Ingestion>, mut request: Request) -> Answer {
    let wait = request.query.get(WAIT)?.unwrap_or(false);
    let format = Events::of(&request)?;
    let (taken, _lease) = this.accept(&mut request, format, wait).await?;
    let places = match wait {
        true => this.wait_for(&taken.drafts, &request.stopping).await,
        false => None,
    };
    let status = if places.is_some() { StatusCode::OK } else { StatusCode::ACCEPTED };
    Ok(http::json(status, &receipt(taken, places)?))
}

async fn options(_: Arc<Ingestion>, request: Request) -> Answer {
    Ok(handshake(&request))
}

pub(super) fn conflict(seq: Seq) -> Violation {
    Violation::new(
        "/id",
        format!("is stored at seq {seq} with other content; this event is parked as id_conflict"),
    )
}

fn receipt(taken: Taken, places: Option<Places>) -> Result<Receipt, Problem> {
    let Taken { is_batch, mut ids, rejected, .. } = taken;
    let place = |index| places.as_ref()?.get(&index).copied();
    if let (false, &[Some(id)]) = (is_batch, ids.as_slice()) {
        let seq = place(0).transpose().map_err(|seq| {
            let violation = conflict(seq);
            let mut problem =
                Problem::new(StatusCode::CONFLICT, format!("the id {}", violation.detail));
            problem.errors.push(violation);
            problem
        })?;
        return Ok(Receipt::One { id, seq });
    }

    let invalid =
        rejected.into_iter().map(|r| Rejection { index: r.index, errors: r.refusal.violations });
    let mut rejected: Vec<_> = invalid.collect();
    for (index, id) in ids.iter_mut().enumerate() {
        if let Some(Err(seq)) = place(index) {
            *id = None;
            rejected.push(Rejection { index, errors: vec![conflict(seq)] });
        }
    }
    rejected.sort_by_key(|rejection| rejection.index);
    let seqs = places.is_some().then(|| (0..ids.len()).map(|index| place(index)?.ok()).collect());
    let accepted = ids.len() - rejected.len();
    rejected.truncate(listed_count(rejected.iter().map(|rejection| &*rejection.errors)));
    Ok(Receipt::Batch { accepted, ids, seqs, rejected })
}
