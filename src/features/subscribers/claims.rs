//! Tells retention which entries subscribers are still owed.
//!
//! Holding retention back for a stuck subscriber would also keep all the entries that it does not
//! want. So retention goes on, and leaves only the owed entries in place.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use async_trait::async_trait;
use uuid::Uuid;

use super::{
    DeliveryProgress, Subscribers,
    definition::{change_progress, load_each_progress},
    progress::Missed,
    subscriber::Subscriber,
};
use crate::{
    event::{Entry, MAX_SEQ, Seq},
    storage::{
        Result, StoreError,
        log::retention::{Claim, Claimants, Hold},
    },
};

#[async_trait]
impl Claimants for Subscribers {
    /// Progress is loaded only for the subscribers whose filters may match one of the entries.
    async fn claims(&self, entries: &[Entry]) -> Result<Vec<Claim>> {
        self.refresh().await?;
        let mut candidates = HashMap::<Uuid, (Arc<Subscriber>, Vec<&Entry>)>::new();
        let unfiled: Vec<_> = self.by_filter.read().unfiled().cloned().collect();
        for entry in entries {
            self.by_filter.read().for_each_filed(entry, |subscriber| {
                let new = || (subscriber.clone(), Vec::new());
                let (_, own) = candidates.entry(subscriber.id()).or_insert_with(new);
                if own.last().is_none_or(|last| last.seq() != entry.seq()) {
                    own.push(entry);
                }
            });
        }
        let all: Vec<&Entry> = entries.iter().collect();
        let filed = candidates.values().map(|(subscriber, own)| (subscriber, own));
        let each: Vec<_> =
            filed.chain(unfiled.iter().map(|subscriber| (subscriber, &all))).collect();

        let ids: Vec<_> = each.iter().map(|(subscriber, _)| subscriber.id()).collect();
        let stored = self.stored_progress(&ids).await?;
        let mut claims = Vec::new();
        for (subscriber, entries) in each {
            let progress = stored.get(&subscriber.id());
            let Some(claim) = progress.and_then(|progress| subscriber.claim(progress, entries))
            else {
                continue;
            };
            match (claim.seqs.first(), claim.seqs.last()) {
                (Some(&from), Some(&to)) if subscriber.is_given_up() => {
                    self.note_missed(claim.owner, from, to).await?;
                }
                _ => claims.push(claim),
            }
        }
        Ok(claims)
    }

    async fn done_through(&self, owners: &[Uuid]) -> Result<Vec<Seq>> {
        self.refresh().await?;
        let (stored, mut cursors) = (self.stored_progress(owners).await?, Vec::new());
        let given_up = self.all().into_iter().filter(|subscriber| subscriber.is_given_up());
        let given_up: HashSet<Uuid> = given_up.map(|subscriber| subscriber.id()).collect();
        for owner in owners {
            let progress = stored.get(owner).filter(|progress| progress.exists);
            let mut cursor = progress.map_or(MAX_SEQ, DeliveryProgress::cursor);
            if given_up.contains(owner)
                && let Some(hold) = Hold::load(&*self.context.store, *owner).await?
                && hold.last > cursor
            {
                self.note_missed(*owner, hold.first.max(cursor + 1), hold.last).await?;
                cursor = MAX_SEQ;
            }
            cursors.push(cursor);
        }
        Ok(cursors)
    }
}

impl Subscriber {
    fn claim(&self, progress: &DeliveryProgress, entries: &[&Entry]) -> Option<Claim> {
        if !progress.exists || entries.last()?.seq() <= progress.cursor() {
            return None;
        }
        let is_owed = |entry: &&&Entry| {
            progress.owes(entry.seq(), entry.processed.subject.as_deref())
                && self.spec.selection.wants(entry)
        };
        let owed: Vec<_> = entries.iter().filter(is_owed).collect();
        (!owed.is_empty()).then(|| Claim {
            owner: self.id(),
            name: self.spec.name.clone(),
            seqs: owed.iter().map(|entry| entry.seq()).collect(),
            bytes: owed.iter().map(|entry| entry.size() as u64).sum(),
        })
    }
}

impl Subscribers {
    /// Call this before retention is allowed to take the entries.
    async fn note_missed(&self, owner: Uuid, from: Seq, to: Seq) -> Result<()> {
        let miss = |progress: &mut DeliveryProgress| progress.miss(Missed { from, to });
        change_progress(self.context.store.clone(), owner, miss).await
    }

    /// Loads the progress of these subscribers. If any progress is damaged, the error names its
    /// subscriber.
    pub(super) async fn stored_progress(
        &self,
        ids: &[Uuid],
    ) -> Result<HashMap<Uuid, DeliveryProgress>> {
        let each = load_each_progress(&*self.context.store, ids).await?.into_iter();
        let damaged = |id: Uuid| {
            let owner = self.all().into_iter().find(|subscriber| subscriber.id() == id);
            let name = owner.map_or_else(|| id.to_string(), |owner| owner.spec.name.clone());
            StoreError::Damaged(format!("the subscriber {name}. It is enough to delete it"))
        };
        each.map(|(id, progress)| Ok((id, progress.map_err(|_| damaged(id))?))).collect()
    }
}
