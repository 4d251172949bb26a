//! Removes the entries below the retention mark that nobody needs. Retention does that as the mark
//! passes them, and a task does it again for the held entries that a subscriber is done with.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::Hold;
use crate::{
    event::{Entry, RecordKey, Seq},
    runtime::outage::TaskError,
    storage::{
        Result, Store, StoreError,
        log::{damage::unless_damaged, read_kept, read_seqs},
        state,
        trimming::Step,
    },
};

pub(super) const STEP_ENTRIES: usize = 2000;
/// Holds are written this many at a time, so that they share the store's syncs.
const CONCURRENT_WRITES: usize = 64;
/// While no hold can be released, looking at them takes at most one part in this many of the time.
const IDLE_TIME_FACTOR: u32 = 50;
const MIN_IDLE_PAUSE: Duration = Duration::from_secs(2);

/// Whoever must not lose entries to retention. Both answers must come from stored progress, since
/// a crash takes a subscriber back to that.
#[async_trait]
pub trait Claimants: Send + Sync {
    /// Returns a claim for each subscriber that is still owed any of these entries.
    async fn claims(&self, entries: &[Entry]) -> Result<Vec<Claim>>;

    /// For each owner, the seq up to which it is owed nothing. That is the highest seq for an owner
    /// that has been deleted.
    async fn done_through(&self, owners: &[Uuid]) -> Result<Vec<Seq>>;
}

pub struct Claim {
    pub owner: Uuid,
    pub name: String,
    /// The seqs are rising.
    pub seqs: Vec<Seq>,
    pub bytes: u64,
}

/// Entries on or next to a damaged page cannot be removed. They stay below the retention mark, where
/// no reader sees them.
pub struct Removal {
    pub store: Arc<dyn Store>,
    pub claimants: Arc<dyn Claimants>,
}

impl Removal {
    /// Extends the hold of each subscriber that is owed any of these entries.
    pub(super) async fn hold_owed(&self, entries: &[Entry]) -> Result<()> {
        let extend = |Claim { owner, name, seqs, bytes }| async move {
            let Some((&first, &last)) = seqs.first().zip(seqs.last()) else { return Ok(()) };
            Hold::extend(&*self.store, owner, Hold { name, first, last, bytes }).await
        };
        let claims = stream::iter(self.claimants.claims(entries).await?);
        claims.map(extend).buffer_unordered(CONCURRENT_WRITES).try_collect().await
    }

    /// Removes held entries once their subscribers are done with them. It runs even if retention is
    /// off, since retention may have been on before.
    pub async fn release_holds(self: Arc<Self>) -> Result<(), TaskError> {
        loop {
            let started = Instant::now();
            let pause = match self.release_step().await? {
                Step::Progressed => started.elapsed(),
                Step::Idle => (started.elapsed() * IDLE_TIME_FACTOR).max(MIN_IDLE_PAUSE),
            };
            sleep(pause).await;
        }
    }

    /// Goes through one page, from the lowest seq that any subscriber is newly done with.
    async fn release_step(&self) -> Result<Step> {
        let store = &*self.store;
        let (owners, holds): (Vec<_>, Vec<_>) = Hold::load_all(store).await?.into_iter().unzip();
        if holds.is_empty() {
            return Ok(Step::Idle);
        }
        // The cursors are loaded before `remove` asks who else is owed the entries. So if two nodes
        // release the same entry for two subscribers, at least one of them sees that both are done.
        let cursors = self.claimants.done_through(&owners).await?;
        let mark = state::TRIMMED.load(store).await?;
        let done = holds
            .iter()
            .zip(cursors)
            .map(|(hold, cursor)| hold.first..=cursor.min(hold.last).min(mark.removed));
        let done: Vec<_> =
            owners.into_iter().zip(done).filter(|(_, seqs)| !seqs.is_empty()).collect();
        let Some((_, lowest)) = done.iter().min_by_key(|(_, seqs)| seqs.start()) else {
            return Ok(Step::Idle);
        };

        let (entries, through) = read_kept(store, lowest.clone(), STEP_ENTRIES).await?;
        // These holds include all that the mark has passed. What is being released is left out, so
        // that a subscriber that seeks back just now does not keep entries outside any hold.
        let mut holds = Hold::load_all(store).await?;
        for (owner, seqs) in &done {
            holds.entry(*owner).and_modify(|hold| hold.first = seqs.end() + 1);
        }
        self.remove_unowed(*lowest.start()..=through, &entries, mark.through, &holds).await?;
        let passed = done.iter().filter(|(_, seqs)| *seqs.start() <= through);
        let passed: Vec<_> =
            passed.map(|(owner, seqs)| (*owner, through.min(*seqs.end()))).collect();
        let release = |(owner, through)| Hold::release(store, owner, through);
        let releases = stream::iter(passed).map(release).buffer_unordered(CONCURRENT_WRITES);
        releases.try_collect::<()>().await?;
        Ok(Step::Progressed)
    }

    /// Removes what nobody needs in `range`, whose intact entries are `entries`.
    pub(super) async fn remove(
        &self,
        range: RangeInclusive<Seq>,
        entries: &[Entry],
        mark: Seq,
    ) -> Result<()> {
        let holds = Hold::load_all(&*self.store).await?;
        if holds.is_empty() {
            unless_damaged(self.remove_replaced_versions(entries).await)?;
            self.remove_events(range, entries).await
        } else {
            self.remove_unowed(range, entries, mark, &holds).await
        }
    }

    /// A record's value stays until the change that replaces it is trimmed too.
    async fn remove_replaced_versions(&self, entries: &[Entry]) -> Result<()> {
        let (mut replaced, mut tombstones) = (HashMap::new(), Vec::new());
        for entry in entries {
            let Some(change) = entry.record_change() else { continue };
            if change.value.is_none() {
                tombstones.push((change.key.clone(), entry.seq()));
            }
            replaced.insert(change.key, entry.seq() - 1);
        }
        // Tombstones go last, or a crash in between would bring the old value back.
        for versions in [replaced.into_iter().collect(), tombstones] {
            if !versions.is_empty() {
                self.store.remove_record_versions(versions).await?;
            }
        }
        Ok(())
    }

    /// Removes the entries in `range` that are not record changes, and one at a time around damage.
    async fn remove_events(&self, range: RangeInclusive<Seq>, entries: &[Entry]) -> Result<()> {
        match self.store.remove_events(range).await {
            Err(StoreError::Damaged(_)) => {}
            removed => return removed,
        }
        for seq in entries.iter().map(Entry::seq) {
            unless_damaged(self.store.remove_events(seq..=seq).await)?;
        }
        Ok(())
    }

    async fn remove_unowed(
        &self,
        range: RangeInclusive<Seq>,
        entries: &[Entry],
        mark: Seq,
        holds: &HashMap<Uuid, Hold>,
    ) -> Result<()> {
        let unowed = self.unowed(entries, holds).await?;
        unless_damaged(self.remove_unowed_versions(&unowed, entries, mark, holds).await)?;
        if unowed.len() == entries.len() {
            return self.remove_events(range, entries).await;
        }
        let events = unowed.iter().filter(|entry| entry.record_change().is_none());
        unless_damaged(self.remove_entries(events.map(|entry| entry.seq()).collect()).await)?;
        Ok(())
    }

    /// Returns the entries that no subscriber both holds and is owed.
    async fn unowed<'a>(
        &self,
        entries: &'a [Entry],
        holds: &HashMap<Uuid, Hold>,
    ) -> Result<Vec<&'a Entry>> {
        let mut owed = HashSet::new();
        for Claim { owner, seqs, .. } in self.claimants.claims(entries).await? {
            let Some(hold) = holds.get(&owner) else { continue };
            owed.extend(seqs.into_iter().filter(|seq| hold.seqs().contains(seq)));
        }
        Ok(entries.iter().filter(|entry| !owed.contains(&entry.seq())).collect())
    }

    /// Does the work of [`Self::remove_replaced_versions`] while some versions may be owed.
    ///
    /// A version that is owed stays, even if it has been replaced. A tombstone then stays too, or
    /// that version would become the record's value again. So two versions outside `entries` may be
    /// free to go: the one that a change in `entries` replaces, and the record's newest one.
    async fn remove_unowed_versions(
        &self,
        unowed: &[&Entry],
        entries: &[Entry],
        mark: Seq,
        holds: &HashMap<Uuid, Hold>,
    ) -> Result<()> {
        let keys: HashSet<_> =
            entries.iter().filter_map(|entry| Some(entry.record_change()?.key)).collect();
        let Some(first) = entries.first().filter(|_| !keys.is_empty()) else { return Ok(()) };
        let earlier = self.store.newest_seqs(Vec::from_iter(keys.clone()), first.seq() - 1).await?;
        let newest = self.store.newest_seqs(Vec::from_iter(keys), mark).await?;
        let is_later = |seq: &&Seq| entries.last().is_some_and(|last| **seq > last.seq());
        let outside = earlier.values().chain(newest.values().filter(is_later));
        let outside: Vec<Seq> = BTreeSet::from_iter(outside.copied()).into_iter().collect();

        let (mut replaced, mut tombstones) = (Vec::new(), Vec::<(RecordKey, Seq)>::new());
        let mut sort_in = |entry: &Entry| match entry.record_change() {
            Some(change) if newest.get(&change.key) > Some(&entry.seq()) => {
                replaced.push(entry.seq());
            }
            Some(change) if change.value.is_none() => tombstones.push((change.key, entry.seq())),
            _ => {}
        };
        unowed.iter().for_each(|entry| sort_in(entry));
        let mut rest = &outside[..];
        while !rest.is_empty() {
            let page = read_seqs(&*self.store, rest).await?;
            rest = &rest[page.len()..];
            let page: Vec<Entry> = page.into_iter().flatten().collect();
            self.unowed(&page, holds).await?.into_iter().for_each(&mut sort_in);
        }
        self.remove_entries(replaced).await?;

        let mut last_versions = Vec::new();
        for (key, seq) in tombstones {
            let older = self.store.newest_seqs(vec![key], seq - 1).await?;
            last_versions.extend(older.is_empty().then_some(seq));
        }
        self.remove_entries(last_versions).await
    }

    async fn remove_entries(&self, mut seqs: Vec<Seq>) -> Result<()> {
        seqs.sort_unstable();
        if seqs.is_empty() { Ok(()) } else { self.store.remove_entries(seqs).await }
    }
}
