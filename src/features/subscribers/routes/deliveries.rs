//! The routes for the delivery log, and for an operator's interventions: resend, skip and seek.

use actix_web::{
    HttpResponse, get, post,
    web::{Data, Path},
};
use garde::Validate;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    event::{Refusal, time},
    features::subscribers::{
        Subscribers,
        attempts::{Delivery, Outcome, Place},
    },
    http::{self, Answer, Caller, JsonBody, PagePermit, PageSize, Query, scope},
};

#[derive(Deserialize, Validate, IntoParams)]
#[garde(allow_unvalidated)]
#[into_params(parameter_in = Query)]
struct DeliveryParams {
    /// The seq of a fact
    seq: Option<u64>,
    /// One of delivered, failed or delayed
    outcome: Option<Outcome>,
    /// The `next` of the page before
    #[param(value_type = Option<String>)]
    before: Option<Place>,
}

#[derive(Serialize, ToSchema)]
struct DeliveryPage {
    data: Vec<Delivery>,
    #[schema(value_type = Option<String>, required)]
    next: Option<Place>,
}

/// A subscriber's latest attempts, newest first
#[utoipa::path(
    tag = "subscribers",
    security(("key" = ["admin"])),
    params(("name" = String, Path), DeliveryParams, PageSize),
    responses((status = 200, description = "A page", body = DeliveryPage)),
)]
#[get("/subscribers/{name}/deliveries")]
pub(super) async fn list_deliveries(
    _: Caller<scope::Admin>,
    name: Path<String>,
    Query(DeliveryParams { seq, outcome, before }): Query<DeliveryParams>,
    Query(PageSize { limit }): Query<PageSize>,
    _: PagePermit,
    subscribers: Data<Subscribers>,
) -> Answer {
    let id = subscribers.find(&name).await?.id();
    let is_wanted = |delivery: &Delivery| {
        seq.is_none_or(|seq| seq == delivery.seq)
            && outcome.is_none_or(|outcome| outcome == delivery.outcome)
    };
    let (data, next) = subscribers.context.attempts.page(id, before, limit, is_wanted).await?;
    http::ok(&DeliveryPage { data, next })
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct OneFact {
    seq: u64,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Seek {
    /// The seq to go on after; 0 for all that the log has.
    after: Option<u64>,
    /// In place of `after`: go on with the entries that arrived at this time or later.
    #[schema(format = DateTime)]
    since: Option<String>,
}

/// Send one fact again, ahead of the others
#[utoipa::path(
    tag = "subscribers",
    security(("key" = ["admin"])),
    params(("name" = String, Path)),
    request_body = OneFact,
    responses((status = 202, description = "It will be sent")),
)]
#[post("/subscribers/{name}/resend")]
pub(super) async fn resend_fact(
    caller: Caller<scope::Admin>,
    name: Path<String>,
    JsonBody(OneFact { seq }): JsonBody<OneFact>,
    subscribers: Data<Subscribers>,
) -> Answer {
    subscribers.resend(&*subscribers.find(&name).await?, seq).await?;
    tracing::info!(key = caller.key_name(), subscriber = *name, seq, "resending a fact");
    Ok(HttpResponse::Accepted().finish())
}

/// Park a fact that is holding others up
#[utoipa::path(
    tag = "subscribers",
    security(("key" = ["admin"])),
    params(("name" = String, Path)),
    request_body = OneFact,
    responses((status = 204, description = "It is a dead letter")),
)]
#[post("/subscribers/{name}/skip")]
pub(super) async fn skip_fact(
    caller: Caller<scope::Admin>,
    name: Path<String>,
    JsonBody(OneFact { seq }): JsonBody<OneFact>,
    subscribers: Data<Subscribers>,
) -> Answer {
    subscribers.skip(&*subscribers.find(&name).await?, seq).await?;
    tracing::info!(key = caller.key_name(), subscriber = *name, seq, "skipped a fact");
    Ok(HttpResponse::NoContent().finish())
}

/// Move a subscriber's cursor, back or forward
#[utoipa::path(
    tag = "subscribers",
    security(("key" = ["admin"])),
    params(("name" = String, Path)),
    request_body = Seek,
    responses((status = 204, description = "It is moved")),
)]
#[post("/subscribers/{name}/seek")]
pub(super) async fn seek_subscriber(
    caller: Caller<scope::Admin>,
    name: Path<String>,
    JsonBody(Seek { after, since }): JsonBody<Seek>,
    subscribers: Data<Subscribers>,
) -> Answer {
    let subscriber = subscribers.find(&name).await?;
    let after = match (after, since) {
        (Some(after), None) => after,
        (None, Some(text)) => {
            let invalid = || Refusal::invalid("/since", time::parse_error(&text));
            subscribers.seq_before(time::parse(&text).ok_or_else(invalid)?).await?
        }
        _ => {
            return Err(
                Refusal::invalid("/after", "or else since must be given, and not both").into()
            );
        }
    };
    subscribers.seek(&subscriber, after).await?;
    tracing::info!(key = caller.key_name(), subscriber = *name, after, "moved a cursor");
    Ok(HttpResponse::NoContent().finish())
}
