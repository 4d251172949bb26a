//! One client's position in the feed, independent of the transport.
//!
//! The connection asks for a chunk whenever it has room, so a client that stops reading is sent
//! nothing more. A subscription holds only its position, and possibly a page that the response
//! budget can evict.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use bytestring::ByteString;
use futures_util::{Stream, future::OptionFuture, stream};
use serde::Serialize;
use tokio::{sync::watch, time::Instant};
use uuid::Uuid;

use super::{
    Observation,
    feed::{ENTRY_PREFIX, ENTRY_SUFFIX, Frame, Gap, HEAD_TIMEOUT, frame_text},
    feed_page::{Loaded, Loading, Page},
    params::Position,
    transport::Transport,
};
use crate::{
    event::{Entry, Filter, Seq},
    http::CHUNK_BYTES,
    runtime::metrics::Stage,
    storage::{Result, log::Reader},
};

/// About the number of entries that fill a chunk.
const MEMORY_PAGE_ENTRIES: usize = 96;
/// The size of pages from the store grows from this to [`MAX_PAGE_ENTRIES`] while each page is sent
/// within [`FAST_PAGE_TIME`].
const FIRST_PAGE_ENTRIES: usize = 32;
const MAX_PAGE_ENTRIES: usize = 2048;
const FAST_PAGE_TIME: Duration = Duration::from_millis(200);

#[derive(Serialize)]
struct Hello {
    log: Uuid,
    head: Seq,
    /// The key has a filter, so no `stats` frames will come.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    restricted: bool,
}

pub(super) struct Chunk {
    pub bytes: Bytes,
    /// Nothing else may be sent before the next chunk.
    pub ends_within_frame: bool,
}

pub(super) struct Subscription {
    observation: Arc<Observation>,
    reader: Arc<Reader>,
    writer: Writer,
    /// A restricted WebSocket client has none, since it gets neither stats nor keep-alive lines.
    stats: Option<watch::Receiver<ByteString>>,
    page: Option<(Page, Instant)>,
    /// The next page, which is prefetched for a fast client.
    prefetched: Option<Loading>,
    page_entries: usize,
    /// As the tail counted them when these pages were read.
    erasures: u64,
}

/// Fills a chunk, and tracks the client's position.
struct Writer {
    transport: Transport,
    out: Vec<u8>,
    /// Every entry up to here has been fully written, or skipped.
    cursor: Seq,
    /// How many bytes of the next entry's JSON have been written.
    written: usize,
    /// The length of that JSON. If it is different when the rest is read, the entry has been erased.
    length: usize,
    is_broken: bool,
    /// The last cursor sent to the client, which lags when a filter skips entries.
    client_cursor: Seq,
}

impl Writer {
    fn frame(&mut self, Frame { text, cursor }: Frame) {
        self.transport.open_frame(&mut self.out, cursor, text.len());
        self.out.extend(text.as_bytes());
        self.transport.close_frame(&mut self.out);
        self.client_cursor = cursor.unwrap_or(self.client_cursor);
    }

    fn gap(&mut self, gap: Gap) {
        self.frame(gap.frame());
        self.cursor = gap.to;
    }

    /// Returns whether the entry is now fully written. Only an entry that is larger than a chunk is
    /// split, and it shares its chunks with nothing else.
    fn entry(&mut self, seq: Seq, text: &str) -> bool {
        if !self.out.is_empty() && self.out.len() + text.len() > CHUNK_BYTES {
            return false;
        }
        if self.written > 0 && (self.cursor + 1, self.length) != (seq, text.len()) {
            self.is_broken = true;
            return false;
        }
        if self.written == 0 {
            self.length = text.len();
            let length = ENTRY_PREFIX.len() + text.len() + ENTRY_SUFFIX.len();
            self.transport.open_frame(&mut self.out, Some(seq), length);
            self.out.extend_from_slice(ENTRY_PREFIX.as_bytes());
        }
        let end = text.len().min(self.written + CHUNK_BYTES);
        self.out.extend_from_slice(&text.as_bytes()[self.written..end]);
        if end < text.len() {
            (self.cursor, self.written) = (seq - 1, end);
            return false;
        }
        self.out.extend_from_slice(ENTRY_SUFFIX.as_bytes());
        self.transport.close_frame(&mut self.out);
        (self.cursor, self.client_cursor, self.written) = (seq, seq, 0);
        true
    }
}

impl Subscription {
    pub async fn open(
        observation: Arc<Observation>,
        position: Position,
        filter: Filter,
        transport: Transport,
    ) -> Result<Self> {
        let gap = observation.gap_at(position).await?;
        // If the store is unavailable, the feed starts from the last head that this node knows.
        let head = tokio::time::timeout(HEAD_TIMEOUT, observation.tail.fresh_head()).await;
        let head = head.ok().and_then(Result::ok).unwrap_or_else(|| observation.tail.head());
        let cursor = position.after.unwrap_or(head);
        let mut writer = Writer {
            transport,
            out: Vec::new(),
            cursor,
            written: 0,
            length: 0,
            is_broken: false,
            client_cursor: cursor,
        };
        let text = frame_text(
            "hello",
            &Hello { log: observation.tail.log(), head, restricted: filter.within.is_some() },
        );
        writer.frame(Frame { text, cursor: position.after.is_none().then_some(cursor) });
        if let Some(gap) = gap {
            writer.gap(gap);
        }
        observation.metrics.feed_clients.inc();
        let wants_ticks =
            filter.within.is_none() || !matches!(writer.transport, Transport::WebSocket);
        let stats = wants_ticks.then(|| observation.shared.stats_frame.subscribe());
        Ok(Self {
            erasures: observation.tail.erasures(),
            reader: observation.readers.reader(filter),
            observation,
            writer,
            stats,
            page: None,
            prefetched: None,
            page_entries: FIRST_PAGE_ENTRIES,
        })
    }

    /// The stream only ends if a partly sent entry has been trimmed or erased. The client then resumes.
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
        // A filter may skip any number of entries, and other clients share the thread.
        if self.reader.filter().reads_content() {
            tokio::task::yield_now().await;
        }
        tokio::task::coop::consume_budget().await;
        if self.writer.written == 0 {
            let next_stats = OptionFuture::from(self.stats.as_mut().map(watch::Receiver::changed));
            tokio::select! {
                biased;
                Some(Ok(())) = next_stats => {
                    self.write_stats();
                    return Some(());
                }
                () = self.reader.wait_past(self.writer.cursor) => {}
            }
        }
        let erasures = self.observation.tail.erasures();
        if std::mem::replace(&mut self.erasures, erasures) != erasures {
            (self.page, self.prefetched) = (None, None);
        }
        if self.page.is_some() {
            self.write_from_page();
        } else if let Some((entries, through)) = self.read_inline() {
            self.write_entries(&entries, through);
        } else {
            self.take_next_page().await?;
        }
        (!self.writer.is_broken).then_some(())
    }

    fn write_stats(&mut self) {
        if self.page.is_none() && self.prefetched.is_none() {
            self.writer.cursor = self.reader.skip(self.writer.cursor);
        }
        let Writer { cursor, client_cursor, .. } = self.writer;
        let cursor = (cursor > client_cursor).then_some(cursor);
        // Stats tell of the whole log, so they are not for a restricted key.
        if self.reader.filter().within.is_some() {
            self.writer.transport.keep_alive(&mut self.writer.out, cursor);
            self.writer.client_cursor = self.writer.cursor;
        } else if let Some(stats) = &self.stats {
            let text = stats.borrow().clone();
            self.writer.frame(Frame { text, cursor });
        }
    }

    fn read_inline(&self) -> Option<(Vec<Arc<Entry>>, Seq)> {
        if self.prefetched.is_some() {
            return None;
        }
        let unread = self.writer.cursor + 1..=self.observation.tail.head();
        self.reader.read_inline(&unread, MEMORY_PAGE_ENTRIES)
    }

    /// `entries` are all the matches up to `through`.
    fn write_entries(&mut self, entries: &[Arc<Entry>], through: Seq) {
        match entries.first() {
            Some(first) => self.observation.metrics.since(Stage::Feed, first.processed.enriched_at),
            // An entry that is partly sent no longer matches the filter.
            None => self.writer.is_broken = self.writer.written > 0,
        }
        let bytes: usize = entries.iter().map(|entry| entry.size()).sum();
        self.writer.out.reserve(bytes.min(CHUNK_BYTES));
        if entries.iter().all(|entry| self.writer.entry(entry.seq(), entry.json())) {
            self.writer.cursor = through;
        }
    }

    fn write_from_page(&mut self) {
        let Some((page, taken_at)) = &self.page else { return };
        let is_sent = page.entries.with(|entries| {
            self.writer.out.reserve(CHUNK_BYTES);
            while entries.pop_front_if(|entry| self.writer.entry(entry.seq, &entry.text)).is_some()
            {
            }
            entries.is_empty()
        });
        self.page_entries = match is_sent {
            Some(false) => return,
            Some(true) => {
                self.writer.cursor = page.through;
                if taken_at.elapsed() < FAST_PAGE_TIME {
                    (self.page_entries * 4).min(MAX_PAGE_ENTRIES)
                } else {
                    self.page_entries.div_ceil(4)
                }
            }
            // The client stalled, and the budget evicted its page.
            None => {
                self.prefetched = None;
                1
            }
        };
        self.page = None;
    }

    async fn take_next_page(&mut self) -> Option<()> {
        let load = |cursor| self.observation.load_page(&self.reader, cursor, self.page_entries);
        let loading = self.prefetched.take().unwrap_or_else(|| load(self.writer.cursor));
        match loading.await {
            Loaded::Gap(_) if self.writer.written > 0 => return None,
            Loaded::Gap(gap) => self.writer.gap(gap),
            // The partly sent entry no longer matches the filter.
            Loaded::Page(page)
                if self.writer.written > 0
                    && page.entries.with(|entries| entries.is_empty()) == Some(true) =>
            {
                return None;
            }
            Loaded::Page(page) => {
                let is_far_behind =
                    self.observation.tail.head() > page.through + MAX_PAGE_ENTRIES as Seq;
                if self.page_entries == MAX_PAGE_ENTRIES && is_far_behind {
                    self.prefetched = Some(load(page.through));
                }
                self.page = Some((page, Instant::now()));
            }
        }
        Some(())
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.observation.metrics.feed_clients.dec();
    }
}
