//! Serves the HTTP routes under `/erasures`.

use actix_web::{
    get,
    http::StatusCode,
    post,
    web::{Data, Path},
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::{
    Erasures,
    job::{Job, Request},
    status::ErasureStatus,
    target::Target,
};
use crate::{
    event::{FilterSpec, Refusal, time},
    http::{self, Answer, Caller, Departure, JsonBody, Problem, Routes, scope},
};

impl Erasures {
    pub fn add_routes(routes: &mut Routes<'_>) {
        routes.service(start_erasure).service(get_erasure);
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "an object")]
struct NewErasure {
    #[serde(default)]
    #[schema(required)]
    filter: FilterSpec,
    /// Only count the entries that it would erase.
    #[serde(default)]
    dry_run: bool,
}

#[derive(Serialize, ToSchema)]
struct DryRun {
    matched: u64,
}

#[derive(Serialize, ToSchema)]
struct StartedErasure {
    id: Uuid,
}

/// Erase the entries that match a filter, and every copy of them
#[utoipa::path(
    tag = "erasures",
    security(("key" = ["admin"])),
    request_body = NewErasure,
    responses(
        (status = 200, description = "A dry run's count", body = DryRun),
        (status = 202, description = "It will be carried out, whatever crashes", body = StartedErasure),
    ),
)]
#[post("/erasures")]
async fn start_erasure(
    caller: Caller<scope::Admin>,
    JsonBody(NewErasure { filter, dry_run }): JsonBody<NewErasure>,
    departure: Departure,
    erasures: Data<Erasures>,
) -> Answer {
    let compiled = filter
        .compile()
        .map_err(|wrong| Refusal::invalid(&format!("/filter{}", wrong.pointer), wrong.detail))?;
    if compiled.is_empty() {
        return Err(Refusal::invalid(
            "/filter",
            "must have a condition: an empty one would erase everything",
        )
        .into());
    }
    let request = Request { filter, at: time::now(), head: erasures.tail.fresh_head().await? };
    if dry_run {
        let count = async { Ok(erasures.count(&Target::new(request)?).await?) };
        return http::ok(&DryRun { matched: departure.or(count).await? });
    }
    let id = Job::create(&*erasures.store, request).await?;
    erasures.has_news.notify_one();
    tracing::info!(key = caller.key_name(), %id, "began an erasure");
    Ok(http::json(StatusCode::ACCEPTED, &StartedErasure { id }))
}

/// How far an erasure has come
#[utoipa::path(
    tag = "erasures",
    security(("key" = ["admin"])),
    params(("id" = Uuid, Path)),
    responses((status = 200, description = "Its state", body = ErasureStatus)),
)]
#[get("/erasures/{id}")]
async fn get_erasure(_: Caller<scope::Admin>, id: Path<Uuid>, erasures: Data<Erasures>) -> Answer {
    let status = ErasureStatus::load(&*erasures.store, *id).await?;
    http::ok(&status.ok_or_else(|| Problem::not_found("there is no erasure with this id"))?)
}
