//! One client's place in the feed, whatever carries it.

use std::{sync::Arc, time::Duration};

use bytestring::ByteString;
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::{
    Observation,
    feed::{Frame, Gap, HEAD_PATIENCE, Position, frame_text},
};
use crate::{
    event::{Filter, Seq},
    metrics::Stage,
    storage::{Result, StoreError, Stretch},
};

/// What a client holds while it sends, unless it has one of the few turns at catching up.
const SMALL_PAGE: usize = 32;
const STORE_PAUSE: Duration = Duration::from_millis(500);

#[derive(Serialize)]
struct Hello {
    log: Uuid,
    head: Seq,
}

/// Frames, and the cursor after them.
type Page = (Vec<Frame>, Seq);

pub(super) struct Subscription {
    of: Arc<Observation>,
    filter: Arc<Filter>,
    cursor: Seq,
    /// The cursor as the client has it, which lags when a filter passes over entries.
    told: Seq,
    opening: Vec<Frame>,
    stats: watch::Receiver<ByteString>,
    /// With a turn, pages are large, and the next is read while the last is sent.
    turn: Option<OwnedSemaphorePermit>,
    ahead: Option<AbortOnDropHandle<Result<Page>>>,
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
        let (filter, stats) = (Arc::new(filter), of.shared.stats_frame.subscribe());
        Ok(Self { of, filter, cursor, told: cursor, opening, stats, turn: None, ahead: None })
    }

    pub fn log(&self) -> Uuid {
        self.of.tail.log()
    }

    /// The next frames, which may be none. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Vec<Frame> {
        if !self.opening.is_empty() {
            return std::mem::take(&mut self.opening);
        }
        self.turn.take_if(|_| self.ahead.is_none());
        let frames = tokio::select! {
            biased;
            Ok(()) = self.stats.changed() => {
                let cursor = (self.cursor > self.told).then_some(self.cursor);
                Some(vec![Frame { text: self.stats.borrow().clone(), cursor }])
            }
            () = self.of.tail.grown_past(self.cursor) => None,
        };
        let frames = match frames {
            Some(frames) => frames,
            None => self.entries().await,
        };
        self.told = frames.last().and_then(|last| last.cursor).unwrap_or(self.told);
        frames
    }

    async fn entries(&mut self) -> Vec<Frame> {
        if self.turn.is_none() && self.is_behind() {
            self.turn = self.of.shared.catch_up_turns.clone().try_acquire_owned().ok();
        }
        let page = match self.ahead.take() {
            Some(ahead) => {
                ahead.await.map_err(|error| StoreError::Unavailable(error.to_string())).flatten()
            }
            None => self.page().await,
        };
        let frames;
        (frames, self.cursor) = match page {
            Ok(page) => page,
            Err(error) => {
                tracing::debug!(cause = error.to_string(), "a feed client waits for the store");
                tokio::time::sleep(STORE_PAUSE).await;
                return Vec::new();
            }
        };
        if self.turn.is_some() && self.is_behind() {
            self.ahead = Some(AbortOnDropHandle::new(self.of.shared.runtime.spawn(self.page())));
        }
        frames
    }

    fn is_behind(&self) -> bool {
        self.of.tail.head() > self.cursor + SMALL_PAGE as Seq
    }

    fn page(&self) -> impl Future<Output = Result<Page>> + use<> {
        let (of, filter, cursor) = (self.of.clone(), self.filter.clone(), self.cursor);
        let most = if self.turn.is_some() { usize::MAX } else { SMALL_PAGE };
        async move {
            let trimmed = |through| (vec![Gap::trimmed(cursor, through).frame()], through);
            if most > SMALL_PAGE && filter.is_empty() {
                return Ok(match of.tail.next_frames(cursor, most).await? {
                    Stretch::Trimmed(through) => trimmed(through),
                    Stretch::Entries(frames) => {
                        let last = cursor + frames.len() as Seq;
                        (frames.into_iter().map(Frame::from).collect(), last)
                    }
                });
            }
            Ok(match of.tail.next(cursor, most).await? {
                Stretch::Trimmed(through) => trimmed(through),
                Stretch::Entries(entries) => {
                    entries
                        .last()
                        .inspect(|last| of.metrics.since(Stage::Feed, last.processed.enriched_at));
                    let matching = entries.iter().filter(|entry| filter.matches(entry));
                    (
                        matching.map(|entry| entry.framed().into()).collect(),
                        cursor + entries.len() as Seq,
                    )
                }
            })
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.of.metrics.feed_clients.dec();
    }
}
