//! `/dead-letters`.

use std::sync::Arc;

use actix_web::{
    HttpResponse,
    http::{Method, StatusCode},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::DeadLetters;
use crate::{
    config::Scope,
    event::json::{Compact, Json},
    http::{self, Access, Answer, Param, Problem, Request, Route},
    storage::{DeadLetter, LetterQuery, Order},
};

const QUEUE: Param = Param::new("queue", "string", "the name of a queue");
const REASON: Param = Param::new("reason", "string", "a reason, such as invalid");
const AFTER: Param = Param::new("after", "string", "a letter's id, to page oldest first");
const BEFORE: Param = Param::new("before", "string", "a letter's id, to page newest first");

impl DeadLetters {
    pub fn routes(self: &Arc<Self>) -> Vec<Route> {
        let admin = Access::Needs(Scope::Admin);
        vec![
            Route::new((Method::GET, "/dead-letters"), admin, self, list)
                .summary("List dead letters")
                .paged()
                .params(&[QUEUE, REASON, AFTER, BEFORE, Param::LIMIT])
                .answers::<LetterPage<'_>>(200),
            Route::new((Method::DELETE, "/dead-letters"), admin, self, discard_many)
                .summary("Discard the dead letters of a queue or a reason")
                .params(&[QUEUE, REASON])
                .answers::<Discarded>(200),
            Route::new((Method::POST, "/dead-letters/replay"), admin, self, replay_many)
                .summary("Replay the dead letters of a queue or a reason")
                .params(&[QUEUE, REASON])
                .answers::<Replayed>(202),
            Route::new((Method::POST, "/dead-letters/{id}/replay"), admin, self, replay_one)
                .summary("Send a dead letter back to its queue")
                .answers::<Replayed>(202),
            Route::new((Method::DELETE, "/dead-letters/{id}"), admin, self, discard)
                .summary("Discard a dead letter")
                .answers_with(204, &[]),
        ]
    }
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
    Json(Json),
    Text(String),
}

impl<'a> From<&'a DeadLetter> for Letter<'a> {
    fn from(letter: &'a DeadLetter) -> Self {
        let DeadLetter { id, queue, reason, error, attempts, parked_at, body, .. } = letter;
        let json = serde_json::from_slice(body).ok().and_then(|raw| Compact::new(raw, 100).ok());
        let body_base64 = str::from_utf8(body).is_err().then(|| BASE64_STANDARD.encode(body));
        let body = match json {
            Some(json) => Body::Json(json.view().to_owned()),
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
struct Replayed {
    replayed: usize,
}

#[derive(Serialize, ToSchema)]
struct Discarded {
    discarded: u64,
}

fn selection(request: &Request) -> Result<LetterQuery, Problem> {
    let query = &request.query;
    let (queue, reason) = (query.get(QUEUE)?, query.get(REASON)?);
    Ok(LetterQuery {
        id: None,
        queue,
        reason,
        after: query.get(AFTER)?,
        before: query.get(BEFORE)?,
    })
}

async fn list(this: Arc<DeadLetters>, request: Request) -> Answer {
    let mut query = selection(&request)?;
    let order = if query.after.is_some() { Order::OldestFirst } else { Order::NewestFirst };
    let _turn = this.reading.lock().await;
    let letters = this.store.letters(&query, order, request.query.limit()?).await?;
    let mut next = letters.last().map(|last| last.id);
    *(if order == Order::OldestFirst { &mut query.after } else { &mut query.before }) = next;
    if next.is_some() && this.store.letters(&query, order, 1).await?.is_empty() {
        next = None;
    }
    http::ok(&LetterPage { data: letters.iter().map(Letter::from).collect(), next })
}

fn letter_id(request: &Request) -> Result<Uuid, Problem> {
    request.segment(1)?.parse().map_err(|_| no_letter())
}

fn no_letter() -> Problem {
    Problem::not_found("there is no such dead letter")
}

async fn replay_one(this: Arc<DeadLetters>, request: Request) -> Answer {
    let query = LetterQuery { id: Some(letter_id(&request)?), ..LetterQuery::default() };
    let _turn = this.reading.lock().await;
    let letter =
        this.store.letters(&query, Order::OldestFirst, 1).await?.pop().ok_or_else(no_letter)?;
    if !this.queues.contains(&letter.queue) {
        let detail = format!("its queue, {}, is not in the configuration", letter.queue);
        return Err(Problem::new(StatusCode::CONFLICT, detail));
    }
    this.replay(vec![letter]).await?;
    Ok(http::json(StatusCode::ACCEPTED, &Replayed { replayed: 1 }))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Choice {
    queue: Option<String>,
    reason: Option<String>,
}

/// The letters that a request chooses to `verb`. It must name a queue or a reason.
async fn choice(request: Request, verb: &str) -> Result<LetterQuery, Problem> {
    let mut query = selection(&request)?;
    // To pass over a choice that is made in the body would touch more than was asked for.
    let body = request
        .body
        .to_bytes_limited(4096)
        .await
        .map_err(Problem::too_large)?
        .map_err(Problem::bad_request)?;
    if !body.is_empty() {
        let choice: Choice = serde_json::from_slice(&body).map_err(Problem::bad_request)?;
        (query.queue, query.reason) =
            (query.queue.or(choice.queue), query.reason.or(choice.reason));
    }
    if query.queue.is_none() && query.reason.is_none() {
        let detail = format!("say which letters to {verb}, with queue or reason");
        return Err(Problem::bad_request(detail));
    }
    Ok(query)
}

async fn replay_many(this: Arc<DeadLetters>, request: Request) -> Answer {
    let stopping = request.stopping.clone();
    let replayed = this.replay_all(choice(request, "replay").await?, &stopping).await?;
    Ok(http::json(StatusCode::ACCEPTED, &Replayed { replayed }))
}

async fn discard_many(this: Arc<DeadLetters>, request: Request) -> Answer {
    // What is parked from here on has been seen by nobody, and stays.
    let query = LetterQuery { before: Some(Uuid::now_v7()), ..choice(request, "discard").await? };
    let mut discarded = 0;
    while let Some(count) = this.store.remove_some_letters(&query).await? {
        discarded += count;
    }
    http::ok(&Discarded { discarded })
}

async fn discard(this: Arc<DeadLetters>, request: Request) -> Answer {
    match this.store.remove_letters(vec![letter_id(&request)?]).await? {
        0 => Err(no_letter()),
        _ => Ok(HttpResponse::NoContent().finish()),
    }
}
