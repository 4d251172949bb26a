//! Finds the events of a batch whose ids are already stored.

use std::collections::HashMap;

use uuid::Uuid;

use super::{Batch, Outcome};
use crate::{
    event::{Draft, Entry, Seq},
    storage::{LogStore, Result, Store, StoreError, state},
};

/// The outcome of each pending event whose id is in the log, by its index.
pub(super) async fn find(store: &dyn Store, batch: &Batch) -> Result<HashMap<usize, Outcome>> {
    let mut by_id: HashMap<Uuid, Vec<&(usize, Draft)>> = HashMap::new();
    for pending in batch.pending() {
        by_id.entry(pending.1.entry.raw.id).or_default().push(pending);
    }
    let ids: Vec<Uuid> = by_id.keys().copied().collect();
    let with_id = |id: &Uuid| by_id.get(id).into_iter().flatten();

    let trimmed = state::TRIMMED.load(store).await?.through;
    let (mut outcomes, mut unreachable) = (HashMap::new(), Vec::new());
    let log: &dyn LogStore = store;
    let found = log.find_each(&ids, |stored| {
        if is_unreachable(&stored, trimmed) {
            return unreachable.push((stored.seq(), stored.raw.id));
        }
        for (index, draft) in with_id(&stored.raw.id) {
            let is_same = draft.is_duplicate_of(&stored);
            let outcome = if is_same { Outcome::Duplicate } else { Outcome::Conflict };
            outcomes.insert(*index, outcome(stored.seq()));
        }
    });
    let mut damaged_ids = found.await?;
    damaged_ids.extend(remove_unreachable(log, &unreachable).await?);
    for (index, _) in damaged_ids.iter().flat_map(with_id) {
        outcomes.insert(*index, Outcome::OriginalDamaged);
    }
    Ok(outcomes)
}

/// An event at or below the retention mark is in the store, but no reader will ever get it. Either
/// retention is about to remove it, or a frozen node wrote it there: see
/// [`super::AppendLock::is_below_retention`]. Treating a repeat of it as a duplicate would lose the
/// event. A record's value is the exception, since it outlives retention.
fn is_unreachable(stored: &Entry, trimmed: Seq) -> bool {
    stored.seq() <= trimmed && stored.record_change().is_none()
}

/// Removes the entries so that their events can be appended again. Returns the ids that could not
/// be freed because of damage.
async fn remove_unreachable(log: &dyn LogStore, entries: &[(Seq, Uuid)]) -> Result<Vec<Uuid>> {
    let seqs = entries.iter().map(|(seq, _)| *seq);
    let Some((first, last)) = seqs.clone().min().zip(seqs.max()) else { return Ok(Vec::new()) };
    match log.remove_events(first..=last).await {
        Ok(()) => Ok(Vec::new()),
        Err(StoreError::Damaged(_)) => Ok(entries.iter().map(|(_, id)| *id).collect()),
        Err(error) => Err(error),
    }
}
