//! Listing, making, changing and deleting subscribers.

use std::sync::Arc;

use actix_web::{
    HttpResponse, delete, get,
    http::StatusCode,
    patch, put,
    web::{Data, Path},
};
use garde::Validate;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::{IntoParams, ToSchema};

use super::view::View;
use crate::{
    config::SubscriberSettings,
    event::Refusal,
    features::subscribers::{
        Subscribers, actions::no_subscriber, settings::Stored, status::State,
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

#[derive(Deserialize, Validate, IntoParams)]
#[garde(allow_unvalidated)]
#[into_params(parameter_in = Query)]
struct Search {
    /// One of healthy, failing, disabled or orphaned
    state: Option<State>,
    /// A part of the name, in any case
    q: Option<String>,
}

/// The body is taken as plain JSON and parsed like the configuration file's settings, so that an error
/// names every invalid setting and quotes no secret.
fn object(body: Value) -> Result<Map<String, Value>, Refusal> {
    serde_json::from_value(body).map_err(|_| Refusal::invalid("", "must be an object"))
}

impl Subscribers {
    async fn answer_stored(&self, stored: Stored, key: Option<&str>) -> Answer {
        let Stored { subscriber, is_new, secret } = stored;
        tracing::info!(key, subscriber = subscriber.spec.name, is_new, "stored a subscriber");
        let mut view = self.view(subscriber).await;
        view.secret = secret;
        Ok(http::json(if is_new { StatusCode::CREATED } else { StatusCode::OK }, &view))
    }

    pub(super) async fn view(&self, subscriber: Arc<Subscriber>) -> View {
        let status = self.statuses_of(std::slice::from_ref(&subscriber)).await.pop();
        View::new(&subscriber, status.unwrap_or_default())
    }
}

/// List the subscribers, by name
#[utoipa::path(
    tag = "subscribers",
    security(("key" = ["admin"])),
    params(Search, TextCursor, PageSize),
    responses((status = 200, description = "A page", body = SubscriberPage)),
)]
#[get("/subscribers")]
pub(super) async fn list_subscribers(
    _: Caller<scope::Admin>,
    Query(Search { state, q }): Query<Search>,
    Query(TextCursor { after }): Query<TextCursor>,
    Query(PageSize { limit }): Query<PageSize>,
    subscribers: Data<Subscribers>,
) -> Answer {
    match subscribers.refresh().await {
        // A fault in `/stats` names a damaged subscriber. The others are still listed.
        Err(StoreError::Damaged(_)) => {}
        refreshed => refreshed?,
    }
    let part = q.unwrap_or_default().trim().to_lowercase();
    let is_named = |name: &String| *name > after && name.to_lowercase().contains(&part);
    let mut following = subscribers.all();
    following.retain(|subscriber| is_named(&subscriber.spec.name));
    let statuses = subscribers.statuses_of_first(&mut following, state, limit + 1).await?;
    let mut data: Vec<_> = following
        .iter()
        .zip(statuses)
        .map(|(subscriber, status)| View::new(subscriber, status))
        .collect();
    for spec in subscribers.in_file.values().filter(|spec| spec.has_queue() && is_named(&spec.name))
    {
        let status = subscribers.queue_status(&spec.name).await;
        if state.is_none() || status.state == state {
            data.push(View::of_file(spec, status));
        }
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
    JsonBody(settings): JsonBody<Value>,
    subscribers: Data<Subscribers>,
) -> Answer {
    let stored = subscribers.put(&name, object(settings)?).await?;
    subscribers.answer_stored(stored, caller.key_name()).await
}

/// Change some of a subscriber's settings
///
/// The body is a JSON merge patch, in which null removes a setting. A null `secret` makes a new one.
#[utoipa::path(
    tag = "subscribers",
    security(("key" = ["admin"])),
    params(("name" = String, Path)),
    request_body = SubscriberSettings,
    responses((status = 200, description = "It is changed", body = View)),
)]
#[patch("/subscribers/{name}")]
pub(super) async fn patch_subscriber(
    caller: Caller<scope::Admin>,
    name: Path<String>,
    JsonBody(patch): JsonBody<Value>,
    subscribers: Data<Subscribers>,
) -> Answer {
    let stored = subscribers.patch(&name, object(patch)?).await?;
    subscribers.answer_stored(stored, caller.key_name()).await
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
