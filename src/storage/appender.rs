//! Gives entries their seqs: 1, 2, 3… with no holes, across all nodes, and without a lock between
//! them.
//!
//! An entry is only ever written at one above a seq that is committed or that the same ordered
//! insert has just written, and the store refuses a seq that is taken. The loser of a race reads
//! the head again, and goes on with the rest of its batch.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use tokio::{sync::Mutex, time::Instant};
use uuid::Uuid;

use super::{Clash, Inserted, LogStore, Result, Store, StoreError, Tail, state};
use crate::event::{Arrival, Draft, Entry, RecordChange, Seq};

/// An older head is not trusted: retention may have freed the seqs above it, which would then not
/// clash.
const HEAD_LIFETIME: Duration = Duration::from_secs(2);
/// How long to race other nodes without winning once, before the caller is told to come back.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Stored(Seq),
    /// The same event is there already, at this seq.
    Duplicate(Seq),
    /// The id is there already, at this seq, with other content.
    Conflict(Seq),
    /// The store would not take it.
    Refused(String),
}

/// Events on their way into the log. It keeps its progress over a failed [`Appender::append`].
pub struct Batch {
    pending: VecDeque<(usize, Draft)>,
    outcomes: Vec<(usize, Outcome)>,
}

impl Batch {
    pub fn new(drafts: impl IntoIterator<Item = Draft>) -> Self {
        let pending: VecDeque<_> = drafts.into_iter().enumerate().collect();
        Self { outcomes: Vec::with_capacity(pending.len()), pending }
    }

    /// One outcome for each draft, in their order, once an append has succeeded.
    pub fn into_outcomes(mut self) -> impl Iterator<Item = Outcome> {
        self.outcomes.sort_by_key(|(index, _)| *index);
        self.outcomes.into_iter().map(|(_, outcome)| outcome)
    }
}

#[derive(Debug)]
pub enum RecordWrite {
    Written(Seq),
    /// The record has had this value since this seq.
    Unchanged(Seq),
    /// There was nothing to delete.
    Absent,
    PreconditionFailed,
    Refused(String),
}

pub struct Appender {
    store: Arc<dyn Store>,
    tail: Arc<Tail>,
    /// The head after this node's last insert. Its lock makes the node's writers take turns.
    head: Mutex<Option<(Seq, Instant)>>,
}

impl Appender {
    pub fn new(store: Arc<dyn Store>, tail: Arc<Tail>) -> Self {
        Self { store, tail, head: Mutex::new(None) }
    }

    /// Finds every event in the batch its outcome. After an error, call it again.
    pub async fn append(&self, batch: &mut Batch) -> Result<()> {
        let mut remembered = self.head.lock().await;
        let mut window = usize::MAX;
        let mut progressed = Instant::now();
        while !batch.pending.is_empty() {
            let read_at = Instant::now();
            let head = match remembered.take() {
                Some((head, at)) if at.elapsed() < HEAD_LIFETIME => head.max(self.tail.heard()),
                _ => self.store.head().await?,
            };
            let mut entries = Vec::with_capacity(batch.pending.len().min(window));
            for ((_, draft), seq) in batch.pending.iter_mut().take(window).zip(head + 1..) {
                draft.entry.renumber(seq);
                entries.push(&draft.entry);
            }
            let Inserted { count, stopped_by } = self.store.insert(&entries).await?;
            if self.may_be_trimmed(head + 1, read_at).await? {
                continue;
            }

            let settled_before = batch.outcomes.len();
            self.tail.extend(batch.pending.drain(..count).map(|(index, draft)| {
                batch.outcomes.push((index, Outcome::Stored(draft.entry.seq())));
                draft.entry
            }));
            match stopped_by {
                None => {
                    *remembered = Some((head + count as Seq, read_at));
                    window = window.saturating_mul(4);
                }
                Some(Clash::Seq) => {}
                Some(Clash::Id) => self.settle_duplicates(batch).await?,
                Some(Clash::Refused(cause)) => {
                    let refused = batch.pending.pop_front();
                    batch
                        .outcomes
                        .extend(refused.map(|(index, _)| (index, Outcome::Refused(cause))));
                    // A run of refused events must not have the whole batch sent again for each.
                    window = 4;
                }
            }
            if batch.outcomes.len() > settled_before {
                progressed = Instant::now();
            }
            check_patience(progressed)?;
        }
        Ok(())
    }

    /// A process that was frozen between reading the head and writing may have written into seqs
    /// that retention had freed meanwhile, where no reader would ever look.
    async fn may_be_trimmed(&self, written: Seq, head_read_at: Instant) -> Result<bool> {
        Ok(head_read_at.elapsed() > HEAD_LIFETIME
            && state::TRIMMED.load(&*self.store).await?.through >= written)
    }

    /// Settles every pending event whose id is stored, and moves repeats within the batch to its
    /// end, where one more look-up settles them all.
    async fn settle_duplicates(&self, batch: &mut Batch) -> Result<()> {
        let mut by_id: HashMap<Uuid, Vec<&(usize, Draft)>> = HashMap::new();
        for pending in &batch.pending {
            by_id.entry(pending.1.entry.raw.id).or_default().push(pending);
        }
        let ids: Vec<Uuid> = by_id.keys().copied().collect();
        let (mut found, mut strays) = (HashMap::new(), Vec::new());
        let trimmed = state::TRIMMED.load(&*self.store).await?.through;
        let log: &dyn LogStore = &*self.store;
        log.find_each(&ids, |stored| {
            if stored.seq() <= trimmed && stored.record_change().is_none() {
                return strays.push(stored.seq());
            }
            for (index, draft) in by_id.get(&stored.raw.id).into_iter().flatten() {
                let same = draft.repeats(&stored.raw);
                let outcome = if same { Outcome::Duplicate } else { Outcome::Conflict };
                found.insert(*index, outcome(stored.seq()));
            }
        })
        .await?;

        // What lies below the mark is no longer in the log, and so is no original.
        if let Some((first, last)) = strays.iter().min().zip(strays.iter().max()) {
            self.store.remove_events(*first..=*last).await?;
        }

        let mut seen = HashSet::new();
        let unsettled = batch.pending.drain(..).filter(|(index, _)| !found.contains_key(index));
        let (mut firsts, mut repeats): (VecDeque<_>, VecDeque<_>) =
            unsettled.partition(|(_, draft)| seen.insert(draft.entry.raw.id));
        firsts.append(&mut repeats);
        batch.pending = firsts;
        batch.outcomes.extend(found);
        Ok(())
    }

    /// Changes a record if `precondition` accepts the seq of its present value. The check is
    /// exact, because the append at head + 1 only succeeds if nothing came between.
    pub async fn write_record(
        &self,
        change: &RecordChange<'_>,
        arrival: &Arrival,
        precondition: impl Fn(Option<Seq>) -> bool,
    ) -> Result<RecordWrite> {
        let started = Instant::now();
        let mut remembered = tokio::time::timeout(PATIENCE, self.head.lock())
            .await
            .map_err(|_| StoreError::Unavailable("an earlier write has not finished".into()))?;
        *remembered = None;
        let mut stray = None;
        loop {
            let (read_at, head) = (Instant::now(), self.store.head().await?);
            let newest = self.store.record(&change.key, head).await?;
            let present = newest.as_ref().and_then(|e| Some((e.seq(), e.record_change()?.value?)));
            match (present, change.value) {
                _ if stray.is_some() && stray == newest.as_ref().map(Entry::seq) => {}
                _ if !precondition(present.map(|(seq, _)| seq)) => {
                    return Ok(RecordWrite::PreconditionFailed);
                }
                (None, None) => return Ok(RecordWrite::Absent),
                (Some((seq, old)), Some(new)) if old == new => {
                    return Ok(RecordWrite::Unchanged(seq));
                }
                _ => {}
            }
            let mut entry: Entry = change.to_entry(arrival);
            entry.renumber(head + 1);
            match self.store.insert(&[&entry]).await?.stopped_by {
                None if self.may_be_trimmed(head + 1, read_at).await? => stray = Some(head + 1),
                None => {
                    self.tail.extend([entry]);
                    return Ok(RecordWrite::Written(head + 1));
                }
                Some(Clash::Refused(cause)) => return Ok(RecordWrite::Refused(cause)),
                Some(Clash::Seq | Clash::Id) => check_patience(started)?,
            }
        }
    }
}

fn check_patience(since: Instant) -> Result<()> {
    match since.elapsed() > PATIENCE {
        true => Err(StoreError::Unavailable("other nodes keep taking the next seq".into())),
        false => Ok(()),
    }
}
