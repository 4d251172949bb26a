//! `/dead-letters`.

use actix_web::{
    HttpResponse, delete, get,
    http::StatusCode,
    post,
    web::{Data, Path},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use garde::Validate;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use uuid::Uuid;

use super::{DeadLetters, replay::Replayed};
use crate::{
    event::json::{self, Compact},
    http::{
        self, Answer, Caller, JsonBody, PagePermit, PageSize, Problem, Query, Routes, Shutdown,
        scope,
    },
    storage::{DeadLetter, DeadLetterStore, LetterQuery, Order},
};

impl DeadLetters {
    pub fn add_routes(routes: &mut Routes<'_>) {
        routes
            .service(list_dead_letters)
            .service(count_dead_letters)
            .service(replay_dead_letters)
            .service(discard_dead_letters)
            .service(replay_dead_letter)
            .service(discard_dead_letter);
    }
}

#[derive(Deserialize, Validate, IntoParams)]
#[garde(allow_unvalidated)]
#[into_params(parameter_in = Query)]
struct Selection {
    /// The name of a queue
    queue: Option<String>,
    /// A reason, such as invalid
    reason: Option<String>,
}

/// The same selection as a JSON body. Ignoring a body would affect more letters than requested.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct SelectionBody {
    queue: Option<String>,
    reason: Option<String>,
}

impl Selection {
    /// The letters to `verb`. A request must name a queue or a reason.
    fn with_body(self, body: Option<SelectionBody>, verb: &str) -> Result<LetterQuery, Problem> {
        let body = body.unwrap_or_default();
        match (self.queue.or(body.queue), self.reason.or(body.reason)) {
            (None, None) => Err(Problem::bad_request(format!(
                "say which letters to {verb}, with queue or reason"
            ))),
            (queue, reason) => Ok(LetterQuery { queue, reason, ..LetterQuery::default() }),
        }
    }
}

#[derive(Deserialize, Validate, IntoParams)]
#[garde(allow_unvalidated)]
#[into_params(parameter_in = Query)]
struct LetterCursor {
    /// A letter's id: only later letters. A listing then pages oldest first
    after: Option<Uuid>,
    /// A letter's id: only earlier letters
    before: Option<Uuid>,
}

#[derive(Serialize, ToSchema)]
struct LetterPage<'a> {
    data: Vec<Letter<'a>>,
    #[schema(required)]
    next: Option<Uuid>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Letter<'a> {
    id: Uuid,
    queue: &'a str,
    reason: &'a str,
    error: &'a str,
    attempts: u32,
    #[schema(value_type = String, format = DateTime)]
    parked_at: Timestamp,
    /// The message as JSON, or as a string if it is not JSON that any parser would take.
    #[schema(value_type = Value)]
    body: Body,
    /// Its exact bytes, if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Body {
    JsonBody(json::Json),
    Text(String),
}

impl<'a> From<&'a DeadLetter> for Letter<'a> {
    fn from(letter: &'a DeadLetter) -> Self {
        let DeadLetter { id, queue, reason, error, attempts, parked_at, body, .. } = letter;
        let json = serde_json::from_slice(body).ok().and_then(|raw| Compact::new(raw, 100).ok());
        let body_base64 = str::from_utf8(body).is_err().then(|| BASE64_STANDARD.encode(body));
        let body = match json {
            Some(json) => Body::JsonBody(json.view().to_owned()),
            None => Body::Text(String::from_utf8_lossy(body).into()),
        };
        Self {
            id: *id,
            queue,
            reason,
            error,
            attempts: *attempts,
            parked_at: *parked_at,
            body,
            body_base64,
        }
    }
}

#[derive(Serialize, ToSchema)]
struct LetterCount {
    count: u64,
}

#[derive(Serialize, ToSchema)]
struct Discarded {
    discarded: u64,
}

fn no_letter() -> Problem {
    Problem::not_found("there is no such dead letter")
}

/// List dead letters
#[utoipa::path(
    tag = "dead-letters",
    security(("key" = ["admin"])),
    params(Selection, LetterCursor, PageSize),
    responses((status = 200, description = "A page", body = LetterPage)),
)]
#[get("/dead-letters")]
async fn list_dead_letters(
    _: Caller<scope::Admin>,
    Query(Selection { queue, reason }): Query<Selection>,
    Query(LetterCursor { after, before }): Query<LetterCursor>,
    Query(PageSize { limit }): Query<PageSize>,
    _: PagePermit,
    letters: Data<DeadLetters>,
) -> Answer {
    let mut query = LetterQuery { id: None, queue, reason, after, before };
    let order = if after.is_some() { Order::OldestFirst } else { Order::NewestFirst };
    let _reading = letters.reading.lock().await;
    let page = letters.store.letters(&query, order, limit).await?;
    let mut next = page.last().map(|last| last.id);
    match order {
        Order::OldestFirst => query.after = next,
        Order::NewestFirst => query.before = next,
    }
    if next.is_some() && letters.store.letters(&query, order, 1).await?.is_empty() {
        next = None;
    }
    http::ok(&LetterPage { data: page.iter().map(Letter::from).collect(), next })
}

/// Count dead letters
#[utoipa::path(
    tag = "dead-letters",
    security(("key" = ["admin"])),
    params(Selection, LetterCursor),
    responses((status = 200, description = "Their number", body = LetterCount)),
)]
#[get("/dead-letters/count")]
async fn count_dead_letters(
    _: Caller<scope::Admin>,
    Query(Selection { queue, reason }): Query<Selection>,
    Query(LetterCursor { after, before }): Query<LetterCursor>,
    letters: Data<DeadLetters>,
) -> Answer {
    let query = LetterQuery { id: None, queue, reason, after, before };
    http::ok(&LetterCount { count: letters.store.count_letters(&query).await? })
}

/// Replay the dead letters of a queue or a reason
#[utoipa::path(
    tag = "dead-letters",
    security(("key" = ["admin"])),
    params(Selection, LetterCursor),
    responses((status = 202, description = "They are back in their queues", body = Replayed)),
)]
#[post("/dead-letters/replay")]
async fn replay_dead_letters(
    caller: Caller<scope::Admin>,
    Query(selection): Query<Selection>,
    Query(LetterCursor { after, before }): Query<LetterCursor>,
    JsonBody(body): JsonBody<Option<SelectionBody>>,
    letters: Data<DeadLetters>,
    shutdown: Data<Shutdown>,
) -> Answer {
    let query = LetterQuery { after, before, ..selection.with_body(body, "replay")? };
    let replayed = letters.replay_all(query, &shutdown.stopping).await?;
    tracing::info!(key = caller.key_name(), count = replayed.replayed, "replayed dead letters");
    Ok(http::json(StatusCode::ACCEPTED, &replayed))
}

/// Discard the dead letters of a queue or a reason
#[utoipa::path(
    tag = "dead-letters",
    security(("key" = ["admin"])),
    params(Selection, LetterCursor),
    responses((status = 200, description = "They are gone", body = Discarded)),
)]
#[delete("/dead-letters")]
async fn discard_dead_letters(
    caller: Caller<scope::Admin>,
    Query(selection): Query<Selection>,
    Query(LetterCursor { after, before }): Query<LetterCursor>,
    JsonBody(body): JsonBody<Option<SelectionBody>>,
    letters: Data<DeadLetters>,
) -> Answer {
    // Letters that are parked from now on are kept, since nobody has seen them yet.
    let before = Some(before.unwrap_or(Uuid::max()).min(Uuid::now_v7()));
    let query = LetterQuery { after, before, ..selection.with_body(body, "discard")? };
    let (store, mut discarded): (&dyn DeadLetterStore, _) = (&*letters.store, 0);
    while let Some(count) = store.remove_letter_page(&query).await? {
        discarded += count;
    }
    tracing::info!(key = caller.key_name(), count = discarded, "discarded dead letters");
    http::ok(&Discarded { discarded })
}

/// Send a dead letter back to its queue
#[utoipa::path(
    tag = "dead-letters",
    security(("key" = ["admin"])),
    params(("id" = Uuid, Path)),
    responses((status = 202, description = "It is back in its queue", body = Replayed)),
)]
#[post("/dead-letters/{id}/replay")]
async fn replay_dead_letter(
    caller: Caller<scope::Admin>,
    id: Path<Uuid>,
    letters: Data<DeadLetters>,
) -> Answer {
    let query = LetterQuery { id: Some(*id), ..LetterQuery::default() };
    let _reading = letters.reading.lock().await;
    let found = letters.store.letters(&query, Order::OldestFirst, 1).await?;
    let (queue, mut done) =
        (found.first().ok_or_else(no_letter)?.queue.clone(), Replayed::default());
    letters.replay(found, &mut done).await?;
    let conflict = |detail| Err(Problem::new(StatusCode::CONFLICT, detail));
    if done.without_queue > 0 {
        return conflict(format!(
            "its queue, {queue}, is neither in the configuration nor that of the subscriber that parked it"
        ));
    }
    if done.outside_filter > 0 {
        return conflict("its fact is outside the subscriber's current filter or bindings".into());
    }
    tracing::info!(key = caller.key_name(), %id, "replayed a dead letter");
    Ok(http::json(StatusCode::ACCEPTED, &done))
}

/// Discard a dead letter
#[utoipa::path(
    tag = "dead-letters",
    security(("key" = ["admin"])),
    params(("id" = Uuid, Path)),
    responses((status = 204, description = "It is gone")),
)]
#[delete("/dead-letters/{id}")]
async fn discard_dead_letter(
    caller: Caller<scope::Admin>,
    id: Path<Uuid>,
    letters: Data<DeadLetters>,
) -> Answer {
    if letters.store.remove_letters(vec![*id]).await? == 0 {
        return Err(no_letter());
    }
    tracing::info!(key = caller.key_name(), %id, "discarded a dead letter");
    Ok(HttpResponse::NoContent().finish())
}
