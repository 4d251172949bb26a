//! Gives entries their seqs: 1, 2, 3… with no holes, across all nodes, and without a lock between
//! them.
//!
//! An entry is only ever written at one above a seq that is committed or that the same ordered
//! insert has just written, and the store refuses a seq that is taken. The loser of a race reads
//! the head again, and goes on with the rest of its batch.

mod records;

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use tokio::{sync::Mutex, time::Instant};
use uuid::Uuid;

use super::{
    Clash, Inserted, LogStore, Result, Store, StoreError, Tail, integrity::head_at_least, state,
};
use crate::event::{Draft, Entry, Seq};
pub use records::RecordWrite;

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
    /// The id is there already, in an entry that is damaged.
    OriginalDamaged,
    /// The store would not take it.
    Refused(String),
    /// The place for it in the store is damaged.
    Damaged(String),
}

/// Events on their way into the log. It keeps its progress over a failed [`Appender::append`].
pub struct Batch {
    pending: VecDeque<(usize, Draft)>,
    outcomes: Vec<(usize, Outcome)>,
    /// The most events in one insert. It shrinks after a failure, and grows again with each success.
    window: usize,
}

impl Batch {
    pub fn new(drafts: impl IntoIterator<Item = Draft>) -> Self {
        let pending: VecDeque<_> = drafts.into_iter().enumerate().collect();
        Self { outcomes: Vec::with_capacity(pending.len()), pending, window: usize::MAX }
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty() && self.outcomes.is_empty()
    }

    fn settle_first(&mut self, outcome: Outcome) {
        self.outcomes.extend(self.pending.pop_front().map(|(index, _)| (index, outcome)));
    }

    /// One outcome for each draft, in their order, once an append has succeeded.
    pub fn into_outcomes(mut self) -> impl Iterator<Item = Outcome> {
        self.outcomes.sort_by_key(|(index, _)| *index);
        self.outcomes.into_iter().map(|(_, outcome)| outcome)
    }
}

pub struct Appender {
    store: Arc<dyn Store>,
    tail: Arc<Tail>,
    /// Its lock makes the node's writers take turns.
    turn: Mutex<Turn>,
}

/// What one writer leaves to the next.
#[derive(Default)]
struct Turn {
    /// The head after this node's last insert.
    head: Option<(Seq, Instant)>,
    /// A record's change that was sent to the store, and never answered.
    in_doubt: Option<(Entry, Instant)>,
}

impl Appender {
    pub fn new(store: Arc<dyn Store>, tail: Arc<Tail>) -> Self {
        Self { store, tail, turn: Mutex::default() }
    }

    /// This node appends nothing until the result is dropped.
    pub(super) async fn pause(&self) -> impl Sized {
        self.turn.lock().await
    }

    async fn read_head(&self) -> Result<Seq> {
        head_at_least(&*self.store, self.tail.heard()).await
    }

    /// Finds every event in the batch its outcome. After an error, call it again.
    pub async fn append(&self, batch: &mut Batch) -> Result<()> {
        let remembered = &mut self.turn.lock().await.head;
        let mut progressed = Instant::now();
        while !batch.pending.is_empty() {
            let read_at = Instant::now();
            let head = match remembered.take() {
                Some((head, at)) if at.elapsed() < HEAD_LIFETIME => head.max(self.tail.heard()),
                _ => self.read_head().await?,
            };
            let mut entries = Vec::with_capacity(batch.pending.len().min(batch.window));
            for ((_, draft), seq) in batch.pending.iter_mut().take(batch.window).zip(head + 1..) {
                draft.entry.renumber(seq);
                entries.push(&draft.entry);
            }
            let Inserted { count, stopped_by } = match self.store.insert(&entries).await {
                // Which event meets the damage is found by taking them one at a time.
                Err(StoreError::Damaged(cause)) => {
                    if entries.len() == 1 {
                        batch.settle_first(Outcome::Damaged(cause));
                    }
                    batch.window = 1;
                    continue;
                }
                // A disk that is nearly full may have room for fewer.
                Err(error) => {
                    batch.window = entries.len().div_ceil(4);
                    return Err(error);
                }
                Ok(inserted) => inserted,
            };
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
                    batch.window = batch.window.saturating_mul(4);
                }
                Some(Clash::Seq) => {}
                Some(Clash::Id) => self.settle_duplicates(batch).await?,
                Some(Clash::Refused(cause)) => {
                    batch.settle_first(Outcome::Refused(cause));
                    // A run of refused events must not have the whole batch sent again for each.
                    batch.window = 4;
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
        let mut damaged = log
            .find_each(&ids, |stored| {
                if stored.seq() <= trimmed && stored.record_change().is_none() {
                    return strays.push((stored.seq(), stored.raw.id));
                }
                for (index, draft) in by_id.get(&stored.raw.id).into_iter().flatten() {
                    let same = draft.repeats(&stored.raw);
                    let outcome = if same { Outcome::Duplicate } else { Outcome::Conflict };
                    found.insert(*index, outcome(stored.seq()));
                }
            })
            .await?;

        // What lies below the mark is no longer in the log, and so is no original.
        if let Some(((first, _), (last, _))) = strays.iter().min().zip(strays.iter().max()) {
            match self.store.remove_events(*first..=*last).await {
                Err(StoreError::Damaged(_)) => damaged.extend(strays.iter().map(|(_, id)| id)),
                removed => removed?,
            }
        }
        let resent = damaged.iter().filter_map(|id| by_id.get(id)).flatten();
        found.extend(resent.map(|(index, _)| (*index, Outcome::OriginalDamaged)));

        let mut seen = HashSet::new();
        let unsettled = batch.pending.drain(..).filter(|(index, _)| !found.contains_key(index));
        let (mut firsts, mut repeats): (VecDeque<_>, VecDeque<_>) =
            unsettled.partition(|(_, draft)| seen.insert(draft.entry.raw.id));
        firsts.append(&mut repeats);
        batch.pending = firsts;
        batch.outcomes.extend(found);
        Ok(())
    }
}

fn check_patience(since: Instant) -> Result<()> {
    match since.elapsed() > PATIENCE {
        true => Err(StoreError::Unavailable("other nodes keep taking the next seq".into())),
        false => Ok(()),
    }
}
