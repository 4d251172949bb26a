//! `GET /events`, `GET /events/{id}` and `GET /audit`.

use std::sync::Arc;

use actix_web::http::Method;
use serde::Serialize;
use utoipa::ToSchema;
use uuid::Uuid;

use super::{
    Observation, READ,
    feed::{Gap, Position},
    params::{self, AFTER, BEFORE, LAST_SEQ},
};
use crate::{
    config::Scope,
    event::{Entry, Fact, Seq, json::Json},
    http::{self, Access, Answer, Param, Problem, Request, Route},
    storage::{LogStore, Order, Result, state},
};

pub(super) fn routes(this: &Arc<Observation>) -> Vec<Route> {
    vec![
        Route::new((Method::GET, "/events"), READ, this, list)
            .summary("Page through the log")
            .paged()
            .params(&[AFTER, BEFORE, params::LOG, Param::LIMIT])
            .params(&params::FILTERS)
            .answers::<EntryPage>(200),
        Route::new((Method::GET, "/events/{id}"), READ, this, one)
            .summary("The entry of one event")
            .paged()
            .answers::<Entry>(200),
        Route::new((Method::GET, "/audit"), Access::Needs(Scope::Admin), this, audit)
            .summary("Page through the audited facts")
            .paged()
            .params(&[AFTER, BEFORE, Param::LIMIT])
            .answers::<AuditPage>(200),
    ]
}

#[derive(Serialize, ToSchema)]
struct EntryPage {
    data: Vec<Entry>,
    /// The cursor of the following page.
    #[schema(value_type = Option<u64>, required)]
    next: Option<Seq>,
    log: Uuid,
    #[serde(skip_serializing_if = "Option::is_none")]
    gap: Option<Gap>,
}

#[derive(Serialize, ToSchema)]
struct AuditPage {
    #[schema(value_type = Vec<Fact>)]
    data: Vec<Json>,
    #[schema(value_type = Option<u64>, required)]
    next: Option<Seq>,
}

fn order(after: Option<Seq>) -> Order {
    if after.is_some() { Order::OldestFirst } else { Order::NewestFirst }
}

impl Observation {
    pub(super) async fn trimmed(&self) -> Result<Seq> {
        Ok(state::TRIMMED.load(&*self.store).await?.through)
    }
}

async fn list(this: Arc<Observation>, Request { query, .. }: Request) -> Answer {
    let (position, before) = (Position::of(&query)?, query.read(BEFORE, params::parse_seq)?);
    let (filter, limit) = (params::filter(&query)?, query.limit()?);
    let foreign = position.log.is_some_and(|log| log != this.tail.log());
    let unknown = this.unknown_cursor(position).await?.or(before.filter(|_| foreign));
    let (after, before) = match unknown {
        Some(_) => (0, None),
        None => (position.after.unwrap_or(0), before),
    };
    let last = this.tail.fresh_head().await?.min(before.unwrap_or(LAST_SEQ).saturating_sub(1));
    let order = order(position.after);

    let mut trimmed = this.trimmed().await?;
    let mut found = this.index.search(&filter, after.max(trimmed) + 1..=last, order, limit).await?;
    // Retention may have moved on under the search.
    trimmed = this.trimmed().await?;
    let mut next = found.entries.last().map(Entry::seq).filter(|_| found.more);
    found.entries.retain(|entry| entry.seq() > trimmed);
    let met_the_oldest = order == Order::OldestFirst
        || (found.damaged.is_none() && next.is_none_or(|next| next <= trimmed));
    let mut gap = match unknown {
        Some(cursor) => Some(Gap::unknown_cursor(cursor, trimmed)),
        None => (after < trimmed && met_the_oldest).then(|| Gap::trimmed(after, trimmed)),
    };
    // A page ends at damage. It has room for one gap, so if it began with one, the next page tells.
    match (found.damaged, gap) {
        (Some(damaged), None) => {
            (next, gap) = (Some(order.last(&damaged)), Some(Gap::damaged(damaged)))
        }
        (Some(damaged), Some(_)) if order == Order::OldestFirst => next = Some(damaged.start() - 1),
        (Some(damaged), Some(_)) => next = Some(damaged.end() + 1),
        (None, _) => {}
    }
    http::ok(&EntryPage { data: found.entries, next, log: this.tail.log(), gap })
}

async fn one(this: Arc<Observation>, request: Request) -> Answer {
    let missing = || Problem::not_found("no event with this id is in the log");
    let log: &dyn LogStore = &*this.store;
    let id = request.segment(1)?.parse().map_err(|_| missing())?;
    http::ok(&log.find(id).await?.ok_or_else(missing)?)
}

async fn audit(this: Arc<Observation>, Request { query, .. }: Request) -> Answer {
    let (after, before) =
        (query.read(AFTER, params::parse_seq)?, query.read(BEFORE, params::parse_seq)?);
    let range = after.unwrap_or(0) + 1..=before.unwrap_or(LAST_SEQ).saturating_sub(1);
    let lines = this.store.audit(range.clone(), order(after), query.limit()?).await?;
    let mut next = lines.last().map(|last| last.seq);
    if let Some(last) = next
        && this.store.audit(order(after).rest(&range, last), order(after), 1).await?.is_empty()
    {
        next = None;
    }
    http::ok(&AuditPage { data: lines.into_iter().map(|line| line.fact).collect(), next })
}
