//! One client's place in the feed, whatever carries it.
//!
//! Its connection asks for a chunk whenever it has room, so a client that stops reading is given
//! nothing more. It holds only its place, and perhaps a page that the budget can take back.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use bytestring::ByteString;
use futures_util::{Stream, stream};
use serde::Serialize;
use tokio::{sync::watch, time::Instant};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::{
    Observation,
    feed::{Frame, Gap, HEAD_PATIENCE, Position, frame_text},
    feed_page::{Loaded, Page},
    transport::Transport,
};
use crate::{
    event::{Filter, Framed, Seq},
    http::CHUNK_BYTES,
    metrics::Stage,
    storage::Result,
};

/// About as many as fill a chunk.
const MEMORY_PAGE: usize = 96;
/// Pages from the store grow from the one to the other while each is sent within [`QUICK_PAGE`].
const FIRST_PAGE: usize = 32;
const LARGEST_PAGE: usize = 2048;
const QUICK_PAGE: Duration = Duration::from_millis(200);

#[derive(Serialize)]
struct Hello {
    log: Uuid,
    head: Seq,
}

pub(super) struct Chunk {
    pub bytes: Bytes,
    /// Nothing else may be sent before the next chunk.
    pub ends_within_frame: bool,
}

pub(super) struct Subscription {
    of: Arc<Observation>,
    filter: Arc<Filter>,
    writer: Writer,
    stats: watch::Receiver<ByteString>,
    page: Option<(Page, Instant)>,
    /// The page after that one, for a client that is quick.
    ahead: Option<AbortOnDropHandle<Loaded>>,
    page_entries: usize,
}

/// Fills a chunk, and keeps the client's place.
struct Writer {
    transport: Transport,
    out: Vec<u8>,
    /// Every entry up to here has been written whole, or passed over.
    cursor: Seq,
    /// How much has been written of the entry after `cursor`.
    written: usize,
    /// The cursor as the client has it, which lags when a filter passes over entries.
    told: Seq,
}

impl Writer {
    fn frame(&mut self, Frame { text, cursor }: Frame) {
        self.transport.open_frame(&mut self.out, cursor, text.len());
        self.out.extend(text.as_bytes());
        self.transport.close_frame(&mut self.out);
        self.told = cursor.unwrap_or(self.told);
    }

    fn gap(&mut self, gap: Gap) {
        self.frame(gap.frame());
        self.cursor = gap.to;
    }

    /// Returns whether the entry is now written whole. Only one that is larger than a chunk is
    /// split, and it has its chunks to itself.
    fn entry(&mut self, Framed { seq, text }: &Framed) -> bool {
        if !self.out.is_empty() && self.out.len() + text.len() > CHUNK_BYTES {
            return false;
        }
        if self.written == 0 {
            self.transport.open_frame(&mut self.out, Some(*seq), text.len());
        }
        let end = text.len().min(self.written + CHUNK_BYTES);
        self.out.extend_from_slice(&text.as_bytes()[self.written..end]);
        if end < text.len() {
            (self.cursor, self.written) = (seq - 1, end);
            return false;
        }
        self.transport.close_frame(&mut self.out);
        (self.cursor, self.told, self.written) = (*seq, *seq, 0);
        true
    }
}

impl Subscription {
    pub async fn open(
        of: Arc<Observation>,
        position: Position,
        filter: Filter,
        transport: Transport,
    ) -> Result<Self> {
        let unknown = of.unknown_cursor(position).await?;
        // With the store away, the feed starts from the last head that this node knows.
        let head = tokio::time::timeout(HEAD_PATIENCE, of.tail.fresh_head()).await;
        let head = head.ok().and_then(Result::ok).unwrap_or_else(|| of.tail.head());
        let cursor = position.after.unwrap_or(head);
        let mut writer = Writer { transport, out: Vec::new(), cursor, written: 0, told: cursor };
        let text = frame_text("hello", &Hello { log: of.tail.log(), head });
        writer.frame(Frame { text, cursor: position.after.is_none().then_some(cursor) });
        if let Some(cursor) = unknown {
            writer.gap(Gap::unknown_cursor(cursor, of.trimmed().await?));
        }
        of.metrics.feed_clients.inc();
        let (filter, stats) = (Arc::new(filter), of.shared.stats_frame.subscribe());
        Ok(Self { of, filter, writer, stats, page: None, ahead: None, page_entries: FIRST_PAGE })
    }

    /// It ends only if an entry that is half sent has left the log. The client then resumes, and is
    /// told of the gap.
    pub fn into_chunks(self) -> impl Stream<Item = Chunk> {
        stream::unfold(self, async |mut this| {
            while this.writer.out.is_empty() {
                this.advance().await?;
            }
            let bytes = std::mem::take(&mut this.writer.out).into();
            Some((Chunk { bytes, ends_within_frame: this.writer.written > 0 }, this))
        })
    }

    async fn advance(&mut self) -> Option<()> {
        // A filter may pass over any number of entries, and other clients share the thread.
        tokio::task::coop::consume_budget().await;
        if self.writer.written == 0 {
            tokio::select! {
                biased;
                Ok(()) = self.stats.changed() => self.write_stats(),
                () = self.of.tail.grown_past(self.writer.cursor) => {}
            }
        }
        if !self.writer.out.is_empty() {
            return Some(());
        }
        if self.page.is_some() {
            self.write_from_page();
        } else if self.ahead.is_some() || !self.write_from_memory() {
            self.take_next_page().await?;
        }
        Some(())
    }

    fn write_stats(&mut self) {
        let Writer { cursor, told, .. } = self.writer;
        let text = self.stats.borrow().clone();
        self.writer.frame(Frame { text, cursor: (cursor > told).then_some(cursor) });
    }

    /// Returns false if the next entry is not in memory.
    fn write_from_memory(&mut self) -> bool {
        let entries = self.of.tail.in_memory(self.writer.cursor, MEMORY_PAGE);
        let Some(first) = entries.first() else { return false };
        self.of.metrics.since(Stage::Feed, first.processed.enriched_at);
        for entry in &entries {
            if self.filter.matches(entry) && !self.writer.entry(&entry.framed()) {
                break;
            }
            self.writer.cursor = entry.seq();
        }
        true
    }

    fn write_from_page(&mut self) {
        let Some((page, taken_at)) = &self.page else { return };
        let is_sent = page.frames.with(|frames| {
            self.writer.out.reserve(CHUNK_BYTES);
            while frames.pop_front_if(|frame| self.writer.entry(frame)).is_some() {}
            frames.is_empty()
        });
        self.page_entries = match is_sent {
            Some(false) => return,
            Some(true) => {
                self.writer.cursor = page.through;
                match taken_at.elapsed() < QUICK_PAGE {
                    true => (self.page_entries * 4).min(LARGEST_PAGE),
                    false => self.page_entries.div_ceil(4),
                }
            }
            // The client had stalled, and its page was taken back.
            None => {
                self.ahead = None;
                1
            }
        };
        self.page = None;
    }

    async fn take_next_page(&mut self) -> Option<()> {
        let load = |cursor| self.of.load_page(&self.filter, cursor, self.page_entries);
        let loading = self.ahead.take().unwrap_or_else(|| load(self.writer.cursor));
        match loading.await.ok()? {
            Loaded::Gap(_) if self.writer.written > 0 => return None,
            Loaded::Gap(gap) => self.writer.gap(gap),
            Loaded::Page(page) => {
                let is_far_behind = self.of.tail.head() > page.through + LARGEST_PAGE as Seq;
                if self.page_entries == LARGEST_PAGE && is_far_behind {
                    self.ahead = Some(load(page.through));
                }
                self.page = Some((page, Instant::now()));
            }
        }
        Some(())
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.of.metrics.feed_clients.dec();
    }
}
