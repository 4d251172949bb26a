//! Listing, making, changing and deleting subscribers.

use std::sync::Arc;

use actix_web::{
    HttpResponse, delete, get,
    http::StatusCode,
    put,
    web::{Data, Path},
};
use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::view::View;
use crate::{
    config::SubscriberSettings,
    event::Refusal,
    features::subscribers::{
        Subscribers,
        actions::{Stored, no_subscriber},
        subscriber::Subscriber,
    },
    http::{self, Answer, Caller, JsonBody, PageSize, Query, TextCursor, scope},
    storage::StoreError,
};

#[derive(Serialize, ToSchema)]
struct SubscriberPage {
    data: Vec<View>,
    #[schema(required)]
    next: Option<String>,
}

impl Subscribers {
    pub(super) async fn view(&self, subscriber: Arc<Subscriber>) -> View {
        let status = self.statuses_of(std::slice::from_ref(&subscriber)).await.pop();
        View::new(&subscriber, status.unwrap_or_default())
    }
}

/// List the subscribers, by name
#[utoipa::path(
    tag = "subscribers",
    security(("key" = ["admin"])),
    params(TextCursor, PageSize),
    responses((status = 200, description = "A page", body = SubscriberPage)),
)]
#[get("/subscribers")]
pub(super) async fn list_subscribers(
    _: Caller<scope::Admin>,
    Query(TextCursor { after }): Query<TextCursor>,
    Query(PageSize { limit }): Query<PageSize>,
    subscribers: Data<Subscribers>,
) -> Answer {
    match subscribers.refresh().await {
        // A fault in `/stats` names a damaged subscriber. The others are still listed.
        Err(StoreError::Damaged(_)) => {}
        refreshed => refreshed?,
    }
    let following = subscribers.all().into_iter().filter(|subscriber| subscriber.spec.name > after);
    let following: Vec<_> = following.take(limit + 1).collect();
    let statuses = subscribers.statuses_of(&following).await;
    let mut data: Vec<_> = following
        .iter()
        .zip(statuses)
        .map(|(subscriber, status)| View::new(subscriber, status))
        .collect();
    for spec in subscribers.in_file.values().filter(|spec| spec.has_queue() && spec.name > after) {
        data.push(View::of_file(spec, subscribers.queue_status(&spec.name).await));
    }
    data.sort_by(|a, b| a.name.cmp(&b.name));
    let next = data.get(limit).and(data.get(limit - 1)).map(|last| last.name.clone());
    data.truncate(limit);
    http::ok(&SubscriberPage { data, next })
}

/// A subscriber's settings and progress
#[utoipa::path(
    tag = "subscribers",
    security(("key" = ["admin"])),
    params(("name" = String, Path)),
    responses((status = 200, description = "The subscriber", body = View)),
)]
#[get("/subscribers/{name}")]
pub(super) async fn get_subscriber(
    _: Caller<scope::Admin>,
    name: Path<String>,
    subscribers: Data<Subscribers>,
) -> Answer {
    if let Some(spec) = subscribers.in_file.get(&*name).filter(|spec| spec.has_queue()) {
        return http::ok(&View::of_file(spec, subscribers.queue_status(&name).await));
    }
    let subscriber = subscribers.refresh_one(&name).await?.ok_or_else(no_subscriber)?;
    http::ok(&subscribers.view(subscriber).await)
}

/// Make a subscriber, or replace its settings
///
/// A change keeps the cursor, and also the `url`, `headers` and `secret` that it leaves out.
#[utoipa::path(
    tag = "subscribers",
    security(("key" = ["admin"])),
    params(("name" = String, Path)),
    request_body = SubscriberSettings,
    responses(
        (status = 200, description = "It is changed", body = View),
        (status = 201, description = "It is made", body = View),
    ),
)]
#[put("/subscribers/{name}")]
pub(super) async fn put_subscriber(
    caller: Caller<scope::Admin>,
    name: Path<String>,
    // The body is taken as plain JSON and parsed like the configuration file's settings, so that an
    // error names every invalid setting and quotes no secret.
    JsonBody(settings): JsonBody<Value>,
    subscribers: Data<Subscribers>,
) -> Answer {
    let settings: Map<_, _> =
        serde_json::from_value(settings).map_err(|_| Refusal::invalid("", "must be an object"))?;
    let Stored { subscriber, is_new, secret } = subscribers.put(&name, settings).await?;
    tracing::info!(key = caller.key_name(), subscriber = *name, is_new, "stored a subscriber");
    let mut view = subscribers.view(subscriber).await;
    view.secret = secret;
    Ok(http::json(if is_new { StatusCode::CREATED } else { StatusCode::OK }, &view))
}

/// Delete a subscriber, with the facts that it still owes
#[utoipa::path(
    tag = "subscribers",
    security(("key" = ["admin"])),
    params(("name" = String, Path)),
    responses((status = 204, description = "It is gone")),
)]
#[delete("/subscribers/{name}")]
pub(super) async fn delete_subscriber(
    caller: Caller<scope::Admin>,
    name: Path<String>,
    subscribers: Data<Subscribers>,
) -> Answer {
    subscribers.delete(&name).await?;
    tracing::info!(key = caller.key_name(), subscriber = *name, "deleted a subscriber");
    Ok(HttpResponse::NoContent().finish())
}
