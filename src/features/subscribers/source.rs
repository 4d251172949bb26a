//! Reads a subscriber's facts: from the log, from the subscriber's hold below the retention mark,
//! and from its resend list.

use std::{ops::RangeInclusive, sync::Arc};

use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use tokio::time::Instant;
use uuid::Uuid;

use super::{
    fact::{Content, FactMaker, Lane, lane_of},
    progress::{FactId, Fetched, Page, Read},
    read_ahead::{MAX_WAIT, ReadAhead},
};
use crate::{
    config::{Selection, SubscriberSpec},
    event::{Entry, Filter, Seq},
    features::keys::Access,
    runtime::memory::Reservation,
    storage::{
        Order, Result, Store, StoreError,
        lists::{ALL_POSITIONS, ListItem, ListKind},
        log::{LogRead, Reader, Tail, read_kept, read_seqs, retention::Hold},
    },
};

/// Where the index cannot pick out the wanted entries, at least this many are read at once.
const MIN_SCAN_ENTRIES: usize = 1024;
/// With smaller pages, reading takes too little of a subscriber's time to be worth overlapping.
const MIN_READ_AHEAD_ENTRIES: usize = 100;

pub(super) struct Source {
    pub store: Arc<dyn Store>,
    pub tail: Arc<Tail>,
    pub reader: Arc<Reader>,
    pub maker: Arc<FactMaker>,
    pub read_ahead: Mutex<Option<ReadAhead>>,
    pub last_forward_read: Mutex<Option<Instant>>,
    pub spec: Arc<SubscriberSpec>,
    pub id: Uuid,
}

/// The contents for a prefix of the ids that were asked for, in the same order. `None` stands for a
/// fact that is gone or no longer wanted.
type Contents = Vec<Option<Content>>;

/// How an attempt to bring listed facts into memory has ended.
enum Listed {
    Fetched(Fetched),
    /// There is no room for the first fact, which has this size.
    NoRoom(usize),
}

impl Source {
    fn selection(&self) -> &Selection {
        &self.spec.selection
    }

    /// Makes the read that the subscriber's progress has asked for.
    pub async fn fetch(&self, read: Read, recipient: &Access) -> Result<Fetched> {
        Ok(match read {
            Read::Listed(ids) => self.fetch_listed(&ids, recipient).await?,
            Read::Again { from, limit, listed } => {
                let items = self.items(from..=*ALL_POSITIONS.end(), limit).await?;
                let parsed =
                    items.iter().map(|item| Ok((item.position, serde_json::from_str(&item.body)?)));
                Fetched::Again { facts: parsed.collect::<Result<_>>()?, listed }
            }
            Read::Lane { lane, subject, after, through, limit } => {
                self.fetch_lane(lane, subject, after + 1..=through, limit).await?
            }
            Read::Forward { after, limit } => {
                let page = self.read_forward(after, limit).await?;
                self.start_read_ahead(page.through, limit);
                Fetched::Forward { after, page }
            }
        })
    }

    /// Reads a page of the wanted facts that follow the seq `after`.
    pub async fn read_forward(&self, after: Seq, limit: usize) -> Result<Page> {
        let range = after + 1..=self.tail.head();
        if range.is_empty() {
            return Ok(Page { facts: Vec::new(), through: after });
        }
        let ahead = self.read_ahead.lock().take_if(|ahead| ahead.after == after);
        let ahead = ahead.filter(|ahead| ahead.erasures == self.tail.erasures());
        let read = match OptionFuture::from(ahead.map(ReadAhead::take)).await.flatten() {
            Some(read) => read,
            None => self.reader.read(range.clone(), self.entries_for(limit)).await?,
        };
        Ok(match read {
            LogRead::Entries { entries, through } => self.page(entries, through, limit),
            LogRead::Trimmed(trimmed) => {
                self.read_held(after + 1..=trimmed.min(*range.end()), limit).await?
            }
            LogRead::Damaged(through) => self.pass_damage(&range, through),
        })
    }

    /// Returns how many entries to read for `limit` facts. The reader applies only the filter, so
    /// more entries are needed if the bindings may reject some.
    fn entries_for(&self, limit: usize) -> usize {
        if self.selection().binds_everything() { limit } else { limit.max(MIN_SCAN_ENTRIES) }
    }

    fn start_read_ahead(&self, after: Seq, limit: usize) {
        let (head, erasures) = (self.tail.head(), self.tail.erasures());
        let is_far_behind = head > after + limit as Seq && self.tail.in_memory(after, 1).is_empty();
        // A subscriber that is slow over each page would not come for the next in time.
        let last_read = self.last_forward_read.lock().replace(Instant::now());
        let is_quick = last_read.is_some_and(|at| at.elapsed() < MAX_WAIT);
        if is_far_behind && is_quick && limit >= MIN_READ_AHEAD_ENTRIES {
            let (reader, maker) = (self.reader.clone(), self.maker.clone());
            let ahead = ReadAhead::start(
                reader,
                maker,
                after + 1..=head,
                self.entries_for(limit),
                erasures,
            );
            *self.read_ahead.lock() = Some(ahead);
        }
    }

    /// Reads the next facts of a lane that is behind. The index finds them if the lane's subject is
    /// known. Below the retention mark there is no index, so one scan serves all lanes.
    async fn fetch_lane(
        &self,
        lane: Lane,
        subject: Option<String>,
        range: RangeInclusive<Seq>,
        limit: usize,
    ) -> Result<Fetched> {
        let (after, filter) = (range.start() - 1, &self.selection().filter);
        self.tail.wait_past(range.end() - 1).await;
        let is_all_wanted = self.selection().binds_everything() && subject.is_some();
        let count = if is_all_wanted { limit } else { limit.max(MIN_SCAN_ENTRIES) };
        let subject = subject.filter(|subject| filter.matches_subject(Some(subject)));
        let subjects = subject.map_or_else(|| filter.subjects.clone(), |subject| vec![subject]);
        let reader = self.reader.with_filter(Filter { subjects, ..filter.clone() });
        let page = match reader.read(range.clone(), count).await? {
            LogRead::Entries { mut entries, through } => {
                entries
                    .retain(|entry| entry.processed.subject.as_deref().map(lane_of) == Some(lane));
                self.page(entries, through, limit)
            }
            LogRead::Trimmed(trimmed) => {
                let held = after + 1..=trimmed.min(*range.end());
                let page = self.read_held(held, MIN_SCAN_ENTRIES).await?;
                return Ok(Fetched::Lanes { only: None, after, page });
            }
            LogRead::Damaged(through) => self.pass_damage(&range, through),
        };
        Ok(Fetched::Lanes { only: Some(lane), after, page })
    }

    /// Makes a page of at most `limit` facts from the entries that match the bindings. `entries`
    /// must be all the entries that match the filter up to `through`.
    fn page(&self, entries: Vec<Arc<Entry>>, through: Seq, limit: usize) -> Page {
        let wanted = entries.into_iter().filter(|entry| self.selection().binds(entry));
        let facts: Vec<_> = wanted.take(limit).map(Content::Entry).collect();
        let last = facts.last().filter(|_| facts.len() == limit);
        Page { through: last.map_or(through, Content::seq), facts }
    }

    fn pass_damage(&self, range: &RangeInclusive<Seq>, through: Seq) -> Page {
        let (subscriber, from) = (&self.spec.name, range.start());
        tracing::error!(subscriber, from, through, "damaged entries have no facts");
        Page { facts: Vec::new(), through: through.min(*range.end()) }
    }

    /// Reads a page from `range`, which lies below the retention mark. Only this subscriber's hold
    /// is read. The hold's range may also contain entries that were kept for other subscribers, so
    /// the filter is applied here.
    async fn read_held(&self, range: RangeInclusive<Seq>, limit: usize) -> Result<Page> {
        let hold = Hold::load(&*self.store, self.id).await?;
        let held = hold.map(|hold| hold.first.max(*range.start())..=hold.last.min(*range.end()));
        let Some(held) = held.filter(|held| !held.is_empty()) else {
            return Ok(Page { facts: Vec::new(), through: *range.end() });
        };
        let count =
            if self.selection().is_everything() { limit } else { limit.max(MIN_SCAN_ENTRIES) };
        let (store, spec) = (self.store.clone(), self.spec.clone());
        let read = self.reader.client().run(async move {
            let (mut entries, through) = read_kept(&*store, held, count).await?;
            entries.retain(|entry| spec.selection.filter.matches(entry));
            Ok::<_, StoreError>((entries.into_iter().map(Arc::new).collect(), through))
        });
        let (entries, through) = read.await?;
        Ok(self.page(entries, through, limit))
    }

    /// Brings listed facts into memory. If the first fact has no room, the contents are dropped
    /// during the wait for memory, and are read again afterwards.
    async fn fetch_listed(&self, ids: &[FactId], recipient: &Access) -> Result<Fetched> {
        let mut reserved = None;
        loop {
            match self.try_fetch_listed(ids, recipient, reserved).await? {
                Listed::Fetched(fetched) => return Ok(fetched),
                Listed::NoRoom(bytes) => reserved = Some(self.maker.wait_for_room(bytes).await),
            }
        }
    }

    /// The facts after the first are left out if there is no room for them.
    async fn try_fetch_listed(
        &self,
        ids: &[FactId],
        recipient: &Access,
        mut reserved: Option<Reservation>,
    ) -> Result<Listed> {
        let contents = self.contents(ids).await?;
        let unwanted = ids.iter().zip(&contents).filter(|(_, content)| content.is_none());
        self.forget(unwanted.map(|(id, _)| *id).collect()).await?;

        let (mut facts, mut has_any) = (Vec::new(), false);
        for (id, content) in ids.iter().zip(&contents) {
            let Some(content) = content else {
                facts.push((*id, None));
                continue;
            };
            // The subscriber wants the fact, so it stays owed for a worker that may see it.
            let cleared = content.clear_for(self.selection(), recipient).ok_or_else(|| {
                StoreError::Denied("the next fact is outside the filter of this key".into())
            })?;
            let fact = if has_any {
                self.maker.try_make(cleared)
            } else {
                self.maker.try_make_first(cleared, reserved.take())
            };
            match fact {
                Some(fact) => facts.push((*id, Some(fact))),
                None if has_any => break,
                None => return Ok(Listed::NoRoom(content.size())),
            }
            has_any = true;
        }
        Ok(Listed::Fetched(Fetched::Listed(facts)))
    }

    /// Removes the resent facts among `done` from the resend list. Facts of the log are ignored.
    pub async fn forget(&self, done: Vec<FactId>) -> Result<()> {
        let positions: Vec<u64> = done.into_iter().filter_map(FactId::position).collect();
        if positions.is_empty() {
            return Ok(());
        }
        self.store.remove_items(ListKind::Again.of(self.id), positions).await
    }

    /// Reads the contents for a prefix of `ids`, which must be in rising order. One call reads
    /// either from the resend list or from the log, never from both.
    pub async fn contents(&self, ids: &[FactId]) -> Result<Contents> {
        let positions: Vec<u64> = ids.iter().map_while(|id| id.position()).collect();
        if !positions.is_empty() {
            return self.contents_in_list(&positions).await;
        }
        let seqs: Vec<Seq> = ids.iter().filter_map(|id| id.seq()).collect();
        let mut entries: Vec<_> = self.tail.each_in_memory(&seqs).into_iter().map(Some).collect();
        if let Some(last) = seqs.last().filter(|_| entries.is_empty()) {
            // Another node may have listed the facts, and this node's store may be a moment behind.
            self.tail.wait_past(last - 1).await;
            let mut page = read_seqs(&*self.store, &seqs).await?;
            if page.iter().any(Option::is_none) {
                self.tail.fresh_head().await?;
                page = read_seqs(&*self.store, &seqs).await?;
            }
            entries.extend(page.into_iter().map(|entry| entry.map(Arc::new)));
        }
        Ok(entries.into_iter().map(|entry| self.if_wanted(Content::Entry(entry?))).collect())
    }

    /// Whether all of these facts are still there, with their content.
    pub async fn are_unerased(&self, mut ids: &[FactId]) -> Result<bool> {
        let is_whole = |content: &Option<Content>| {
            content.as_ref().is_some_and(|content| !content.entry().processed.erased)
        };
        while !ids.is_empty() {
            let contents = self.contents(ids).await?;
            if contents.is_empty() || !contents.iter().all(is_whole) {
                return Ok(false);
            }
            ids = &ids[contents.len()..];
        }
        Ok(true)
    }

    async fn contents_in_list(&self, positions: &[u64]) -> Result<Contents> {
        let Some((first, last)) = positions.first().zip(positions.last()) else {
            return Ok(Vec::new());
        };
        let items = self.items(*first..=*last, positions.len()).await?;
        let reached = items.last().map_or(*last, |item| item.position);
        let content =
            |position: &u64| match items.binary_search_by_key(position, |item| item.position) {
                Ok(index) => Ok(self.if_wanted(serde_json::from_str(&items[index].body)?)),
                Err(_) => Ok(None),
            };
        positions.iter().take_while(|position| **position <= reached).map(content).collect()
    }

    async fn items(&self, positions: RangeInclusive<u64>, limit: usize) -> Result<Vec<ListItem>> {
        self.store.items(ListKind::Again.of(self.id), positions, Order::OldestFirst, limit).await
    }

    /// The filter may have changed since the fact was listed.
    fn if_wanted(&self, content: Content) -> Option<Content> {
        self.selection().wants(&content.entry()).then_some(content)
    }
}
