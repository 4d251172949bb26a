//! `GET /audit`.

use actix_web::{get, web::Data};
use serde::Serialize;
use utoipa::ToSchema;

use super::Audit;
use crate::{
    event::{Fact, Seq, json::Json},
    http::{self, Answer, Caller, PagePermit, PageSize, Query, Routes, SeqBounds, scope},
};

impl Audit {
    pub fn add_routes(routes: &mut Routes<'_>) {
        routes.service(list_audit);
    }
}

#[derive(Serialize, ToSchema)]
struct AuditPage {
    #[schema(value_type = Vec<Fact>)]
    data: Vec<Json>,
    #[schema(value_type = Option<u64>, required)]
    next: Option<Seq>,
}

/// Page through the audited facts
#[utoipa::path(
    tag = "audit",
    security(("key" = ["admin"])),
    params(SeqBounds, PageSize),
    responses((status = 200, description = "A page", body = AuditPage)),
)]
#[get("/audit")]
async fn list_audit(
    _: Caller<scope::Admin>,
    Query(bounds): Query<SeqBounds>,
    Query(PageSize { limit }): Query<PageSize>,
    _: PagePermit,
    audit: Data<Audit>,
) -> Answer {
    let (range, order) = (bounds.range(), bounds.order());
    let lines = audit.store.audit(range.clone(), order, limit).await?;
    let mut next = lines.last().map(|last| last.seq);
    if let Some(last) = next
        && audit.store.audit(order.rest(&range, last), order, 1).await?.is_empty()
    {
        next = None;
    }
    http::ok(&AuditPage { data: lines.into_iter().map(|line| line.fact).collect(), next })
}
