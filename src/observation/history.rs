//! `GET /events` and `GET /events/{id}`.

use actix_web::{HttpRequest, get, web::Data};
use garde::Validate;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use uuid::Uuid;

use super::{
    Observation,
    feed::{Gap, GapReason},
    params::{FilterParams, Position},
};
use crate::{
    event::{Entry, Seq, id},
    http::{self, Answer, Caller, PagePermit, PageSize, Problem, Query, SeqBounds, scope},
    storage::{self, LogStore, Order},
};

#[derive(Deserialize, Validate, IntoParams)]
#[garde(allow_unvalidated)]
#[into_params(parameter_in = Query)]
struct CursorLog {
    /// The id of the log that your cursor is from
    log: Option<Uuid>,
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

/// Page through the log
#[utoipa::path(
    tag = "events",
    security(("key" = ["read"])),
    params(SeqBounds, CursorLog, PageSize, FilterParams),
    responses((status = 200, description = "A page", body = EntryPage)),
)]
#[get("/events")]
pub(super) async fn list_events(
    caller: Caller<scope::Read>,
    Query(bounds): Query<SeqBounds>,
    Query(CursorLog { log }): Query<CursorLog>,
    Query(PageSize { limit }): Query<PageSize>,
    Query(filter): Query<FilterParams>,
    _: PagePermit,
    observation: Data<Observation>,
) -> Answer {
    let (filter, order) = (filter.compile(&caller)?, bounds.order());
    let (bounds, cursor_gap) = observation.check_bounds(bounds, log).await?;
    let after = bounds.after.unwrap_or(0);
    let last = observation.tail.fresh_head().await?.min(*bounds.range().end());

    let index = observation.readers.index.clone();
    let search = async move { index.search(&filter, after + 1..=last, order, limit).await };
    let found = observation.readers.scheduler.client().run(search).await?;
    let (mut next, trimmed) = (found.reached(), found.trimmed);
    let reached_oldest = order == Order::OldestFirst || (found.damaged.is_none() && next.is_none());
    let trimmed_gap = (after < trimmed && reached_oldest).then(|| Gap::trimmed(after, trimmed));
    let mut gap = match cursor_gap {
        Some(gap) if gap.reason == GapReason::UnknownCursor => Some(Gap { to: trimmed, ..gap }),
        // A page holds only one gap, so the next page reports what has been trimmed.
        Some(_) if trimmed_gap.is_some() && order == Order::OldestFirst => {
            let (next, log) = (Some(after), observation.tail.log());
            return http::ok(&EntryPage { data: Vec::new(), next, log, gap: cursor_gap });
        }
        gap => gap.or(trimmed_gap),
    };
    // A page ends at damage. It can hold only one gap, so if it already has one, the next page
    // reports the damage.
    match (found.damaged, gap) {
        (Some(damaged), None) => {
            (next, gap) = (Some(order.last(&damaged)), Some(Gap::damaged(damaged)))
        }
        (Some(damaged), Some(_)) if order == Order::OldestFirst => next = Some(damaged.start() - 1),
        (Some(damaged), Some(_)) => next = Some(damaged.end() + 1),
        (None, _) => {}
    }
    http::ok(&EntryPage { data: found.entries, next, log: observation.tail.log(), gap })
}

impl Observation {
    /// Returns the bounds to read within, and a gap if the given cursor is not in this log.
    async fn check_bounds(
        &self,
        bounds: SeqBounds,
        log: Option<Uuid>,
    ) -> storage::Result<(SeqBounds, Option<Gap>)> {
        let shared = self.tail.lineage().shared_with(log.unwrap_or(self.tail.log()));
        let gap = match (bounds.after, bounds.before, shared) {
            (Some(_), ..) => self.gap_at(Position { after: bounds.after, log }).await?,
            (None, Some(before), None) => Some(Gap::unknown_cursor(before, 0)),
            (None, Some(before), Some(shared)) => {
                (before.saturating_sub(1) > shared).then(|| Gap::restored(before, shared))
            }
            (None, None, _) => None,
        };
        let bounds = match gap {
            None => bounds,
            Some(Gap { reason: GapReason::Restored, to, .. }) if bounds.after.is_some() => {
                SeqBounds { after: Some(to), ..bounds }
            }
            Some(Gap { reason: GapReason::Restored, to, .. }) => {
                SeqBounds { before: Some(to + 1), ..bounds }
            }
            Some(_) => SeqBounds::default(),
        };
        Ok((bounds, gap))
    }

    /// Of the entries that stay below the retention mark, readers may see only a record's value.
    async fn is_trimmed(&self, entry: &Entry) -> storage::Result<bool> {
        let trimmed = self.trimmed().await?;
        match entry.record_change() {
            Some(change) if entry.seq() <= trimmed => {
                let newest = self.store.newest_seqs(vec![change.key], trimmed).await?;
                Ok(newest.values().any(|seq| *seq != entry.seq()))
            }
            _ => Ok(entry.seq() <= trimmed),
        }
    }
}

#[derive(Deserialize, Validate, IntoParams)]
#[garde(allow_unvalidated)]
#[into_params(parameter_in = Query)]
struct IdSource {
    /// The source within which the id is unique, for an id of your own
    source: Option<String>,
}

/// The entry of one event
#[utoipa::path(
    tag = "events",
    security(("key" = ["read"])),
    params(("id" = String, Path), IdSource),
    responses((status = 200, description = "The entry", body = Entry)),
)]
#[get("/events/{id}")]
pub(super) async fn get_event(
    caller: Caller<scope::Read>,
    Query(IdSource { source }): Query<IdSource>,
    request: HttpRequest,
    _: PagePermit,
    observation: Data<Observation>,
) -> Answer {
    let log: &dyn LogStore = &*observation.store;
    let (given, sender) = (http::last_segment(&request), caller.sender());
    let within = source.as_deref().unwrap_or(sender.default_source());
    let mapped = id::within_source(within, &given);
    let mut ids = vec![sender.claim(within, mapped), mapped];
    ids.dedup();
    // A CloudEvent's id is mapped even if it is a UUID, so with a source that is tried first.
    if let Ok(uuid) = Uuid::try_parse(&given) {
        ids.insert(if source.is_some() { ids.len() } else { 0 }, uuid);
    }
    for id in ids {
        let is_wanted = |entry: &Entry| {
            caller.may_see(entry)
                && source.as_ref().is_none_or(|source| *source == entry.raw.source)
        };
        if let Some(entry) = log.find(id).await?.filter(is_wanted)
            && !observation.is_trimmed(&entry).await?
        {
            return http::ok(&entry);
        }
    }
    let hint = if source.is_none() { ". For an id of your own, add ?source=" } else { "" };
    Err(Problem::not_found(format!("no event with this id is in the log{hint}")))
}
