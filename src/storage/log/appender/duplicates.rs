//! Finds the events of a batch whose ids are already stored.

use std::collections::{BTreeSet, HashMap};

use uuid::Uuid;

use super::{Batch, Outcome};
use crate::{
    event::{Draft, Entry, Seq},
    storage::{LogStore, Result, Store, StoreError, log::retention::Hold, state},
};

/// The outcome of each pending event whose id is in the log, by its index.
pub(super) async fn find(store: &dyn Store, batch: &Batch) -> Result<HashMap<usize, Outcome>> {
    let mut by_id: HashMap<Uuid, Vec<&(usize, Draft)>> = HashMap::new();
    for pending in batch.pending() {
        by_id.entry(pending.1.entry.raw.id).or_default().push(pending);
    }
    let ids: Vec<Uuid> = by_id.keys().copied().collect();
    let with_id = |id: &Uuid| by_id.get(id).into_iter().flatten();

    let trimmed = state::trimmed_through(store).await?;
    let (mut outcomes, mut unreachable) = (HashMap::new(), Vec::new());
    let log: &dyn LogStore = store;
    let found = log.find_each(&ids, |stored| {
        if is_unreachable(&stored, trimmed) {
            unreachable.push((stored.seq(), stored.raw.id));
        }
        for (index, draft) in with_id(&stored.raw.id) {
            let is_same = draft.is_duplicate_of(&stored);
            let outcome = if is_same { Outcome::Duplicate } else { Outcome::Conflict };
            outcomes.insert(*index, outcome(stored.seq()));
        }
    });
    let mut damaged_ids = found.await?;
    if !unreachable.is_empty() {
        let holds = Hold::load_all(store).await?;
        unreachable.retain(|(seq, _)| !holds.values().any(|hold| hold.seqs().contains(seq)));
    }
    for (index, _) in unreachable.iter().flat_map(|(_, id)| with_id(id)) {
        outcomes.remove(index);
    }
    damaged_ids.extend(remove_unreachable(log, &unreachable).await?);
    for (index, _) in damaged_ids.iter().flat_map(with_id) {
        outcomes.insert(*index, Outcome::OriginalDamaged);
    }
    Ok(outcomes)
}

/// An event at or below the retention mark is in the store, but no reader will ever get it. Either
/// retention is about to remove it, or a frozen node wrote it there: see
/// [`super::AppendLock::is_below_retention`]. Treating a repeat of it as a duplicate would lose the
/// event. A record's value and an entry in a subscriber's hold are the exceptions, since they outlive
/// retention.
fn is_unreachable(stored: &Entry, trimmed: Seq) -> bool {
    stored.seq() <= trimmed && stored.record_change().is_none()
}

/// Removes the entries so that their events can be appended again. Returns the ids that could not
/// be freed because of damage.
async fn remove_unreachable(log: &dyn LogStore, entries: &[(Seq, Uuid)]) -> Result<Vec<Uuid>> {
    let seqs: BTreeSet<Seq> = entries.iter().map(|(seq, _)| *seq).collect();
    if seqs.is_empty() {
        return Ok(Vec::new());
    }
    match log.remove_entries(seqs.into_iter().collect()).await {
        Ok(()) => Ok(Vec::new()),
        Err(StoreError::Damaged(_)) => Ok(entries.iter().map(|(_, id)| *id).collect()),
        Err(error) => Err(error),
    }
}
