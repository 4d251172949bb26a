//! Reads a subscriber's facts: from the log, and from its own list where the log no longer has them.

use std::{
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use uuid::Uuid;

use super::{
    fact::{Content, FactMaker, Lane, lane_of},
    progress::{FactId, Fetched, Page, Read},
};
use crate::{
    config::{Selection, SubscriberSpec},
    event::{Filter, Seq},
    features::keys::Access,
    storage::{
        Order, PageLimit, Result, Select, Store, StoreError,
        lists::{ALL_POSITIONS, List, ListItem, ListKind},
        log::{
            Tail, TailRead,
            index::{Index, Matches, Watch},
        },
        state,
    },
};

/// With bindings, which the index knows nothing of, at least this many entries are read at once.
const MIN_SCAN_ENTRIES: usize = 1024;

pub(super) struct Source {
    pub store: Arc<dyn Store>,
    pub tail: Arc<Tail>,
    pub index: Arc<Index>,
    pub maker: Arc<FactMaker>,
    pub spec: Arc<SubscriberSpec>,
    pub id: Uuid,
    pub watch: Option<Watch>,
    /// Its list may hold facts, which are to be cleared away once they are delivered.
    pub may_have_kept: AtomicBool,
}

/// The first of the facts that were asked for, with `None` for one that is gone or unwanted.
type Contents = Vec<Option<Content>>;

impl Source {
    fn selection(&self) -> &Selection {
        &self.spec.selection
    }

    /// Returns once there may be a fact after `seq`.
    pub async fn wait_past(&self, seq: Seq) {
        match &self.watch {
            Some(watch) => watch.wait_past(seq).await,
            None => _ = self.tail.wait_past(seq).await,
        }
    }

    /// The facts up to `queued_through` come from the list alone.
    pub async fn fetch(
        &self,
        read: Read,
        queued_through: Seq,
        recipient: &Access,
    ) -> Result<Fetched> {
        Ok(match read {
            Read::Listed(ids) => self.fetch_listed(&ids, queued_through, recipient).await?,
            Read::Again { from, limit, listed } => {
                let positions = from..=*ALL_POSITIONS.end();
                let items = self.items(ListKind::Again, positions, None, limit).await?;
                let parsed =
                    items.iter().map(|item| Ok((item.position, serde_json::from_str(&item.body)?)));
                Fetched::Again { facts: parsed.collect::<Result<_>>()?, listed }
            }
            Read::Lane { lane, subject, after, through, limit } => {
                self.tail.wait_past(through - 1).await;
                let range = after + 1..=through;
                let page = self.read(range, Some((lane, subject)), limit, queued_through).await?;
                Fetched::Lane { lane, after, page }
            }
            Read::Forward { after, limit } => Fetched::Forward {
                after,
                page: self.read_forward(after, limit, queued_through).await?,
            },
        })
    }

    pub async fn read_forward(
        &self,
        after: Seq,
        limit: usize,
        queued_through: Seq,
    ) -> Result<Page> {
        self.read(after + 1..=self.tail.head(), None, limit, queued_through).await
    }

    /// One page from the start of `range`, perhaps only of one lane.
    async fn read(
        &self,
        range: RangeInclusive<Seq>,
        lane: Option<(Lane, Option<String>)>,
        limit: usize,
        queued_through: Seq,
    ) -> Result<Page> {
        let (first, last) = range.clone().into_inner();
        let (lane, subject) = lane.unzip();
        if range.is_empty() {
            return Ok(Page { facts: Vec::new(), through: first - 1 });
        }
        if first <= queued_through {
            return self.read_kept(first..=last.min(queued_through), lane, limit).await;
        }
        let (entries, mut through) =
            match self.read_log(range, lane.is_some(), subject.flatten(), limit).await? {
                Matches::Entries { entries, through } => (entries, through),
                Matches::Trimmed(trimmed) => {
                    return self.read_kept(first..=last.min(trimmed), lane, limit).await;
                }
                Matches::Damaged(through) => {
                    tracing::error!(
                        subscriber = self.spec.name,
                        from = first,
                        through,
                        "damaged entries have no facts"
                    );
                    (Vec::new(), through.min(last))
                }
            };
        let wanted = entries.into_iter().filter(|entry| {
            lane.is_none_or(|lane| entry.processed.subject.as_deref().map(lane_of) == Some(lane))
                && self.selection().binds(entry)
        });
        let facts: Vec<_> = wanted.take(limit).map(Content::Entry).collect();
        if let Some(last) = facts.last().filter(|_| facts.len() == limit) {
            through = last.seq();
        }
        Ok(Page { facts, through })
    }

    async fn read_log(
        &self,
        range: RangeInclusive<Seq>,
        is_one_lane: bool,
        subject: Option<String>,
        limit: usize,
    ) -> Result<Matches> {
        let filter = &self.selection().filter;
        let is_all_wanted = self.selection().binds_everything() && is_one_lane == subject.is_some();
        let limit = if is_all_wanted { limit } else { limit.max(MIN_SCAN_ENTRIES) };
        if let Some(subject) = subject
            .filter(|subject| filter.subjects.is_empty() || filter.subjects.contains(subject))
        {
            let narrowed = Filter { subjects: vec![subject], ..filter.clone() };
            return self.index.read_matches(&narrowed, range, limit).await;
        }
        let watch = self.watch.as_ref().filter(|_| !is_one_lane);
        match watch.and_then(|watch| watch.matches(range.start() - 1, limit)) {
            Some(matches) => Ok(matches),
            None => self.index.read_matches(filter, range, limit).await,
        }
    }

    async fn read_kept(
        &self,
        range: RangeInclusive<Seq>,
        lane: Option<Lane>,
        limit: usize,
    ) -> Result<Page> {
        let items = self.items(ListKind::Kept, range.clone(), lane, limit).await?;
        let is_cut_short = PageLimit::reached(limit, items.iter().map(|item| item.body.len()));
        let through =
            items.last().filter(|_| is_cut_short).map_or(*range.end(), |last| last.position);
        let facts = items.iter().filter_map(|item| self.parse_if_wanted(item).transpose());
        Ok(Page { facts: facts.collect::<Result<_>>()?, through })
    }

    async fn items(
        &self,
        kind: ListKind,
        positions: RangeInclusive<u64>,
        lane: Option<Lane>,
        limit: usize,
    ) -> Result<Vec<ListItem>> {
        let list = List { kind, subscriber: self.id };
        let items = self.store.items(list, positions, lane, Order::OldestFirst, limit).await?;
        self.may_have_kept.fetch_or(kind == ListKind::Kept && !items.is_empty(), Relaxed);
        Ok(items)
    }

    /// The filter may have changed since an entry was kept.
    fn parse_if_wanted(&self, item: &ListItem) -> Result<Option<Content>> {
        Ok(self.if_wanted(serde_json::from_str(&item.body)?))
    }

    fn if_wanted(&self, content: Content) -> Option<Content> {
        self.selection().wants(&content.entry()).then_some(content)
    }

    /// The first fact waits for room in memory, and the others are left out if there is none.
    async fn fetch_listed(
        &self,
        ids: &[FactId],
        queued_through: Seq,
        recipient: &Access,
    ) -> Result<Fetched> {
        let contents = self.contents(ids, queued_through).await?;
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
                Some(self.maker.make(cleared).await)
            };
            if fact.is_none() {
                break;
            }
            has_any = true;
            facts.push((*id, fact));
        }
        Ok(Fetched::Listed(facts))
    }

    /// Removes any of these facts from the list of those to send again.
    pub async fn forget(&self, done: Vec<FactId>) -> Result<()> {
        let positions: Vec<u64> = done.into_iter().filter_map(FactId::position).collect();
        if positions.is_empty() {
            return Ok(());
        }
        self.store.remove_items(ListKind::Again.of(self.id), positions).await
    }

    /// `ids` are in rising order.
    pub async fn contents(&self, ids: &[FactId], queued_through: Seq) -> Result<Contents> {
        let positions: Vec<u64> = ids.iter().map_while(|id| id.position()).collect();
        if !positions.is_empty() {
            return self.contents_in_list(ListKind::Again, &positions).await;
        }
        let seqs: Vec<Seq> = ids.iter().filter_map(|id| id.seq()).collect();
        let Some(&first) = seqs.first() else { return Ok(Vec::new()) };
        let kept = |through| {
            self.contents_in_list(
                ListKind::Kept,
                &seqs[..seqs.partition_point(|seq| *seq <= through)],
            )
        };
        if first <= queued_through {
            return kept(queued_through).await;
        }

        let mut entries: Vec<_> =
            seqs.iter().map_while(|seq| self.tail.in_memory(seq - 1, 1).pop()).collect();
        let mut limit = PageLimit::new(seqs.len());
        entries.retain(|entry| {
            !limit.is_full() && {
                limit.count(entry.size());
                true
            }
        });
        if entries.is_empty() {
            let page = match self
                .store
                .read(Select::Seqs(seqs.clone()), Order::OldestFirst, seqs.len())
                .await
            {
                Err(StoreError::Damaged(_)) => Vec::new(),
                page => page?,
            };
            // Retention moves its mark before it removes anything, so the mark is read second.
            let trimmed = state::TRIMMED.load(&*self.store).await?.through;
            if first <= trimmed {
                return kept(trimmed).await;
            }
            let in_place =
                page.into_iter().zip(&seqs).take_while(|(entry, seq)| entry.seq() == **seq);
            entries.extend(in_place.map(|(entry, _)| Arc::new(entry)));
        }
        if entries.is_empty() {
            // The tail knows how to tell damage from a store that is a moment behind.
            match self.tail.next(first - 1, 1).await? {
                TailRead::Entries(found) => entries = found,
                TailRead::Trimmed(trimmed) => return kept(trimmed).await,
                TailRead::Damaged(_) => return Ok(vec![None]),
            }
        }
        Ok(entries.into_iter().map(|entry| self.if_wanted(Content::Entry(entry))).collect())
    }

    async fn contents_in_list(&self, kind: ListKind, positions: &[u64]) -> Result<Contents> {
        let Some((first, last)) = positions.first().zip(positions.last()) else {
            return Ok(Vec::new());
        };
        let items = self.items(kind, *first..=*last, None, positions.len()).await?;
        let reached = items.last().map_or(*last, |item| item.position);
        let content =
            |position: &u64| match items.binary_search_by_key(position, |item| item.position) {
                Ok(index) => self.parse_if_wanted(&items[index]),
                Err(_) => Ok(None),
            };
        positions.iter().take_while(|position| **position <= reached).map(content).collect()
    }
}
