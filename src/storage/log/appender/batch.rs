//! A batch of events to append to the log, and the outcome of each.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::event::{Draft, Entry, Seq};

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Stored(Seq),
    /// The same event is already stored, at this seq.
    Duplicate(Seq),
    /// The id is already stored, at this seq, with different content.
    Conflict(Seq),
    /// The id is already stored, in an entry that is damaged.
    OriginalDamaged,
    /// The store rejected the event.
    Refused(String),
    /// The part of the store that the event would be written to is damaged.
    Damaged(String),
}

/// Events to append. The batch keeps its progress when an append fails, so it can be retried.
pub struct Batch {
    /// The drafts that have no outcome yet, each with its index in the original batch.
    pending: VecDeque<(usize, Draft)>,
    outcomes: Vec<(usize, Outcome)>,
    /// The maximum number of events per insert. It shrinks after a failure, and grows again with
    /// each success.
    pub(super) window: usize,
    /// Whether the events' senders have had no answer yet, and so can still be refused.
    pub are_senders_waiting: bool,
}

impl Batch {
    pub fn new(drafts: impl IntoIterator<Item = Draft>) -> Self {
        Self::with_capacity(0, drafts)
    }

    /// Drafts are large, so it saves time to know how many there are.
    pub fn with_capacity(capacity: usize, drafts: impl IntoIterator<Item = Draft>) -> Self {
        let mut pending = VecDeque::with_capacity(capacity);
        pending.extend(drafts.into_iter().enumerate());
        let outcomes = Vec::with_capacity(pending.len());
        Self { outcomes, pending, window: usize::MAX, are_senders_waiting: false }
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty() && self.outcomes.is_empty()
    }

    /// One outcome for each draft, in their order, once an append has succeeded.
    pub fn into_outcomes(mut self) -> impl Iterator<Item = Outcome> {
        self.outcomes.sort_by_key(|(index, _)| *index);
        self.outcomes.into_iter().map(|(_, outcome)| outcome)
    }

    pub(super) fn pending(&self) -> impl ExactSizeIterator<Item = &(usize, Draft)> {
        self.pending.iter()
    }

    /// Assigns the seqs that follow `head` to the next window of events.
    pub(super) fn number_after(&mut self, head: Seq) -> Vec<&Entry> {
        let mut entries = Vec::with_capacity(self.pending.len().min(self.window));
        for ((_, draft), seq) in self.pending.iter_mut().take(self.window).zip(head + 1..) {
            draft.entry.renumber(seq);
            entries.push(&draft.entry);
        }
        entries
    }

    /// Marks the first `count` events as stored, and yields their entries.
    pub(super) fn take_stored(&mut self, count: usize) -> impl Iterator<Item = Entry> {
        self.pending.drain(..count).map(|(index, draft)| {
            self.outcomes.push((index, Outcome::Stored(draft.entry.seq())));
            draft.entry
        })
    }

    pub(super) fn settle_first(&mut self, outcome: Outcome) {
        self.outcomes.extend(self.pending.pop_front().map(|(index, _)| (index, outcome)));
    }

    pub(super) fn settle(&mut self, outcomes: HashMap<usize, Outcome>) {
        self.pending.retain(|(index, _)| !outcomes.contains_key(index));
        self.outcomes.extend(outcomes);
    }

    /// Each repeat of an id within the batch would stop an insert. With all repeats at the end, one
    /// lookup resolves them all.
    pub(super) fn move_repeats_to_end(&mut self) {
        let mut seen = HashSet::new();
        let (mut firsts, mut repeats): (VecDeque<_>, VecDeque<_>) =
            self.pending.drain(..).partition(|(_, draft)| seen.insert(draft.entry.raw.id));
        firsts.append(&mut repeats);
        self.pending = firsts;
    }
}
