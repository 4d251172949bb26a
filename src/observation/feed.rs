//! One client's place in the feed, whatever carries it.

use std::{sync::Arc, time::Duration};

use bytestring::ByteString;
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, watch};
use utoipa::ToSchema;
use uuid::Uuid;

use super::{Observation, params};
use crate::{
    event::{Filter, Seq, json},
    http::{Problem, Query},
    metrics::Stage,
    storage::{Result, Stretch},
};

/// Just after an election, a store can be a moment behind what a client has seen.
const HEAD_PATIENCE: Duration = Duration::from_secs(1);
/// What a client holds while it sends, without one of the few large pages.
const SMALL_PAGE: usize = 32;
const STORE_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Frame {
    pub text: ByteString,
    /// The cursor to resume with after this frame.
    pub cursor: Option<Seq>,
}

pub(super) fn frame_text(kind: &str, data: &impl Serialize) -> ByteString {
    format!(r#"{{"type":"{kind}","data":{}}}"#, json::to_string(data)).into()
}

#[derive(Serialize)]
struct Hello {
    log: Uuid,
    head: Seq,
}

/// Entries that a reader will not get.
#[derive(Clone, Copy, Serialize, ToSchema)]
pub(super) struct Gap {
    #[schema(value_type = u64)]
    pub from: Seq,
    #[schema(value_type = u64)]
    pub to: Seq,
    pub reason: GapReason,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum GapReason {
    Trimmed,
    UnknownCursor,
}

impl Gap {
    pub fn trimmed(after: Seq, through: Seq) -> Self {
        Self { from: after + 1, to: through, reason: GapReason::Trimmed }
    }

    /// The reader is moved from its cursor to just before the oldest entry.
    pub fn unknown_cursor(cursor: Seq, trimmed: Seq) -> Self {
        Self { from: cursor, to: trimmed, reason: GapReason::UnknownCursor }
    }

    fn frame(&self) -> Frame {
        Frame { text: frame_text("gap", self), cursor: Some(self.to) }
    }
}

/// Where a reader says that it stopped.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub log: Option<Uuid>,
    pub after: Option<Seq>,
}

impl Position {
    pub fn of(query: &Query) -> Result<Self, Problem> {
        Ok(Self {
            log: query.get(params::LOG)?,
            after: query.read(params::AFTER, params::parse_seq)?,
        })
    }
}

impl Observation {
    /// The position's cursor, if it is from another log or past the head of this one.
    pub(super) async fn unknown_cursor(&self, position: Position) -> Result<Option<Seq>> {
        let Some(after) = position.after else { return Ok(None) };
        if position.log.is_some_and(|log| log != self.tail.log()) {
            return Ok(Some(after));
        }
        if after <= self.tail.head() || after <= self.tail.fresh_head().await? {
            return Ok(None);
        }
        let reached = tokio::time::timeout(HEAD_PATIENCE, self.tail.grown_past(after - 1)).await;
        Ok(reached.err().map(|_| after))
    }
}

pub(super) struct Subscription {
    of: Arc<Observation>,
    filter: Filter,
    cursor: Seq,
    /// The cursor as the client has it, which lags when a filter passes over entries.
    told: Seq,
    large_page: Option<OwnedSemaphorePermit>,
    opening: Vec<Frame>,
    stats: watch::Receiver<ByteString>,
}

impl Subscription {
    pub async fn open(of: Arc<Observation>, position: Position, filter: Filter) -> Result<Self> {
        let unknown = of.unknown_cursor(position).await?;
        // With the store away, the feed starts from the last head that this node knows.
        let head = tokio::time::timeout(HEAD_PATIENCE, of.tail.fresh_head()).await;
        let head = head.ok().and_then(Result::ok).unwrap_or_else(|| of.tail.head());
        let gap = match unknown {
            Some(cursor) => Some(Gap::unknown_cursor(cursor, of.trimmed().await?)),
            None => None,
        };
        let cursor = gap.map(|gap| gap.to).or(position.after).unwrap_or(head);
        let text = frame_text("hello", &Hello { log: of.tail.log(), head });
        let hello = Frame { text, cursor: position.after.is_none().then_some(cursor) };
        let opening = [hello].into_iter().chain(gap.map(|gap| gap.frame())).collect();
        of.metrics.feed_clients.inc();
        Ok(Self {
            stats: of.shared.stats_frame.subscribe(),
            of,
            filter,
            cursor,
            told: cursor,
            large_page: None,
            opening,
        })
    }

    pub fn log(&self) -> Uuid {
        self.of.tail.log()
    }

    /// The next frames, which may be none. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Vec<Frame> {
        self.large_page = None;
        let frames = self.frames().await;
        self.told = frames.last().and_then(|last| last.cursor).unwrap_or(self.told);
        frames
    }

    async fn frames(&mut self) -> Vec<Frame> {
        if !self.opening.is_empty() {
            return std::mem::take(&mut self.opening);
        }
        tokio::select! {
            biased;
            Ok(()) = self.stats.changed() => {
                let cursor = (self.cursor > self.told).then_some(self.cursor);
                return vec![Frame { text: self.stats.borrow().clone(), cursor }];
            }
            () = self.of.tail.grown_past(self.cursor) => {}
        }
        if self.of.tail.head() - self.cursor > SMALL_PAGE as Seq {
            self.large_page = self.of.shared.large_pages.clone().try_acquire_owned().ok();
        }
        let most = if self.large_page.is_some() { usize::MAX } else { SMALL_PAGE };
        match self.of.tail.next(self.cursor, most).await {
            Ok(Stretch::Entries(entries)) => {
                let Some(last) = entries.last() else { return Vec::new() };
                self.cursor = last.seq();
                self.of.metrics.since(Stage::Feed, last.processed.enriched_at);
                let matching = entries.iter().filter(|entry| self.filter.matches(entry));
                matching
                    .map(|entry| Frame { text: entry.frame().clone(), cursor: Some(entry.seq()) })
                    .collect()
            }
            Ok(Stretch::Trimmed(through)) => {
                vec![Gap::trimmed(std::mem::replace(&mut self.cursor, through), through).frame()]
            }
            Err(error) => {
                tracing::debug!(cause = error.to_string(), "a feed client waits for the store");
                tokio::time::sleep(STORE_PAUSE).await;
                Vec::new()
            }
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.of.metrics.feed_clients.dec();
    }
}
