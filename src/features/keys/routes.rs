//! `/keys`.

use std::{sync::Arc, time::Duration};

use actix_web::{
    HttpResponse, delete, get,
    http::{StatusCode, header},
    post,
    web::{Data, Path},
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Key, Keyring};
use crate::{
    config::{Grant, Rate, Scope},
    event::{FilterSpec, Refusal, Violation, never_null, time},
    http::{
        self, Answer, Caller, JsonBody, PageSize, Query, Routes, StreamDirectory, TextCursor, scope,
    },
};

impl Keyring {
    pub fn add_routes(routes: &mut Routes<'_>) {
        routes.service(create_key).service(list_keys).service(delete_key);
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "an object")]
struct NewKey {
    /// Entries record it as `sentBy`. Several keys may have the same name.
    name: String,
    scopes: Vec<Scope>,
    /// Bounds all that it reads and writes, by `type`, `source`, `subject` and `where`.
    #[serde(default, deserialize_with = "never_null")]
    #[schema(nullable = false)]
    filter: Option<FilterSpec>,
    /// By default, all.
    #[serde(default, deserialize_with = "never_null")]
    #[schema(nullable = false)]
    streams: Option<Vec<String>>,
    /// The subscribers that `consume` is for. By default, all.
    #[serde(default, deserialize_with = "never_null")]
    #[schema(nullable = false)]
    subscribers: Option<Vec<String>>,
    /// The events that it may send to each node, such as `100/s`.
    #[schema(value_type = Option<String>)]
    rate: Option<Rate>,
    /// A duration such as `15m` or `90d`. By default it never expires.
    #[serde(default, with = "humantime_serde")]
    #[schema(value_type = Option<String>)]
    expires_in: Option<Duration>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct KeyView<'a> {
    id: &'a str,
    /// The key itself, which is shown only when it is made.
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<&'a str>,
    #[serde(flatten)]
    grant: &'a Grant,
    from_file: bool,
    #[schema(value_type = Option<String>, format = DateTime, required)]
    created_at: Option<Timestamp>,
    #[schema(value_type = Option<String>, format = DateTime, required)]
    expires_at: Option<Timestamp>,
}

impl<'a> KeyView<'a> {
    fn of(key: &'a Key) -> Self {
        let Key { id, grant, created_at, expires_at, .. } = key;
        let (created_at, expires_at) = (*created_at, *expires_at);
        Self { id, key: None, grant, from_file: !key.is_stored(), created_at, expires_at }
    }
}

/// Make a key
#[utoipa::path(
    tag = "keys",
    security(("key" = ["admin"])),
    request_body = NewKey,
    responses((status = 201, description = "It is made", body = KeyView)),
)]
#[post("/keys")]
async fn create_key(
    caller: Caller<scope::Admin>,
    JsonBody(new): JsonBody<NewKey>,
    keyring: Data<Keyring>,
    directory: Data<dyn StreamDirectory>,
) -> Answer {
    let NewKey { name, scopes, filter, streams, subscribers, rate, expires_in } = new;
    let grant = Grant { name, scopes, filter, streams, subscribers, rate };
    let mut violations = grant.violations();
    if grant.streams.iter().flatten().any(|name| !directory.has(name)) {
        violations.push(Violation::new("/streams", "names a stream that this node does not have"));
    }
    let expires_at = expires_in
        .filter(|life| !life.is_zero())
        .and_then(|life| time::now().checked_add(life).ok());
    if expires_in.is_some() && expires_at.is_none() {
        violations
            .push(Violation::new("/expiresIn", "must be above 0, and end before the year 9999"));
    }
    if !violations.is_empty() {
        return Err(Refusal::from(violations).into());
    }
    let (key, secret) = keyring.create(grant, expires_at).await?;
    tracing::info!(key = caller.key_name(), id = key.id, name = key.grant.name, "made a key");
    Ok(HttpResponse::build(StatusCode::CREATED)
        .insert_header((header::CACHE_CONTROL, "no-store"))
        .json(KeyView { key: Some(&secret), ..KeyView::of(&key) }))
}

#[derive(Serialize, ToSchema)]
struct KeyPage<'a> {
    data: Vec<KeyView<'a>>,
    #[schema(required)]
    next: Option<&'a str>,
}

/// List the keys, by id
#[utoipa::path(
    tag = "keys",
    security(("key" = ["admin"])),
    params(TextCursor, PageSize),
    responses((status = 200, description = "A page", body = KeyPage)),
)]
#[get("/keys")]
async fn list_keys(
    _: Caller<scope::Admin>,
    Query(TextCursor { after }): Query<TextCursor>,
    Query(PageSize { limit }): Query<PageSize>,
    keyring: Data<Keyring>,
) -> Answer {
    keyring.refresh().await?;
    let keys = keyring.list(&after, limit + 1);
    let data: Vec<_> = keys.iter().take(limit).map(Arc::as_ref).map(KeyView::of).collect();
    let next = data.last().filter(|_| keys.len() > limit).map(|last| last.id);
    http::ok(&KeyPage { data, next })
}

/// Revoke a key
#[utoipa::path(
    tag = "keys",
    security(("key" = ["admin"])),
    params(("id" = String, Path)),
    responses((status = 204, description = "Within two seconds, no node takes it")),
)]
#[delete("/keys/{id}")]
async fn delete_key(
    caller: Caller<scope::Admin>,
    id: Path<String>,
    keyring: Data<Keyring>,
) -> Answer {
    keyring.revoke(&id).await?;
    tracing::info!(key = caller.key_name(), id = *id, "revoked a key");
    Ok(HttpResponse::NoContent().finish())
}
