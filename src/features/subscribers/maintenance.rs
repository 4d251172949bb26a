//! Keeps for each subscriber the facts that retention is about to take, and clears away what is no
//! longer needed.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use async_trait::async_trait;
use jiff::Timestamp;
use tokio::time::{Instant, timeout};
use uuid::Uuid;

use super::{
    DeliveryProgress, Subscribers,
    definition::{PROGRESS_PREFIX, load_progress, progress_key},
    fact::Content,
    status::StoredProgress,
};
use crate::{
    event::Entry,
    runtime::outage::TaskError,
    storage::{
        Result, StoreError,
        lists::{ALL_POSITIONS, Admission, ListKind, ListStore},
        log::BeforeTrim,
        state,
    },
};

const INTERVAL: Duration = Duration::from_secs(2);
const SWEEP_INTERVAL: Duration = Duration::from_hours(1);
const FIRST_SWEEP: Duration = Duration::from_mins(1);

/// A copy of what is owed takes the place of holding retention back, which would keep alive all the
/// entries that a stuck subscriber does not want.
#[async_trait]
impl BeforeTrim for Subscribers {
    async fn before_trim(&self, entries: &[Entry]) -> Result<()> {
        self.refresh().await?;
        let (subscribers, Some(last)) = (self.all(), entries.last()) else { return Ok(()) };
        if subscribers.is_empty() {
            return Ok(());
        }
        let stored = self.stored_progress().await?;
        // Up to half of what the step frees may be taken again even on a full disk.
        let mut spare_bytes = entries.iter().map(Entry::size).sum::<usize>() / 2;
        for subscriber in subscribers {
            let Some(progress) =
                stored.get(&subscriber.id()).filter(|progress| progress.cursor() < last.seq())
            else {
                continue;
            };
            let owed = entries.iter().filter(|entry| {
                progress.owes(entry.seq(), entry.processed.subject.as_deref())
                    && subscriber.spec.selection.wants(entry)
            });
            let list = ListKind::Kept.of(subscriber.id());
            let items: Vec<_> = owed
                .map(|entry| Content::Entry(Arc::new(entry.clone())).to_item(list, entry.seq()))
                .collect();
            if items.is_empty() {
                continue;
            }
            let left = spare_bytes.checked_sub(items.iter().map(|item| item.body.len()).sum());
            spare_bytes = left.unwrap_or(0);
            let admission = if left.is_some() { Admission::Always } else { Admission::IfRoom };
            self.context.store.add_items(items, admission).await?;
            subscriber.source.may_have_kept.store(true, Relaxed);
        }
        Ok(())
    }
}

impl Subscribers {
    pub(super) async fn stored_progress(&self) -> Result<HashMap<Uuid, DeliveryProgress>> {
        let each = self.each_stored_progress().await?.into_iter();
        let damaged = |id: Uuid| {
            let owner = self.all().into_iter().find(|subscriber| subscriber.id() == id);
            let name = owner.map_or_else(|| id.to_string(), |owner| owner.spec.name.clone());
            StoreError::Damaged(format!("the subscriber {name}. It is enough to delete it"))
        };
        each.map(|(id, progress)| Ok((id, progress.map_err(|_| damaged(id))?))).collect()
    }

    /// One that is damaged does not fail the others.
    pub(super) async fn each_stored_progress(&self) -> Result<StoredProgress> {
        let mut all = HashMap::new();
        for stored in self.context.store.state(PROGRESS_PREFIX).await? {
            if let Ok(id) = stored.key[PROGRESS_PREFIX.len()..].parse() {
                all.insert(id, serde_json::from_str(&stored.value).map_err(Into::into));
            }
        }
        Ok(all)
    }

    pub async fn maintain(self: Arc<Self>) -> Result<(), TaskError> {
        let mut next_sweep = Instant::now() + FIRST_SWEEP;
        loop {
            let is_asked = timeout(INTERVAL, self.wants_sweep.notified()).await.is_ok();
            for subscriber in self.all() {
                let may_have_kept = &subscriber.source.may_have_kept;
                if may_have_kept.swap(false, Relaxed)
                    && self.clear_delivered(subscriber.id()).await?
                {
                    may_have_kept.store(true, Relaxed);
                }
            }
            let is_due = Instant::now() >= next_sweep;
            if is_asked || is_due {
                self.sweep(is_due).await?;
            }
            if is_due {
                next_sweep = Instant::now() + SWEEP_INTERVAL;
            }
        }
    }

    /// Removes the kept facts up to the cursor, and returns whether others are left.
    async fn clear_delivered(&self, id: Uuid) -> Result<bool> {
        let (store, list) = (&*self.context.store, ListKind::Kept.of(id));
        // What is kept from here on lies above this mark, and may be for a seek that comes meanwhile.
        let trimmed = state::TRIMMED.load(store).await?.through;
        let progress = load_progress(store, id).await?;
        let done = progress.cursor().min(trimmed.max(progress.queued_through));
        let lists: &dyn ListStore = store;
        lists.remove_range(list, 0..=done).await?;
        Ok(!store.positions(list, ALL_POSITIONS, 1).await?.is_empty())
    }

    /// Removes what deleted subscribers have left, and if `is_thorough`, also trims the others' lists.
    async fn sweep(&self, is_thorough: bool) -> Result<()> {
        let (store, mut lists) = (&*self.context.store, Vec::new());
        for kind in ListKind::ALL {
            lists.extend(store.list_owners(kind).await?.into_iter().map(|owner| kind.of(owner)));
        }
        let with_progress = store.state_versions(PROGRESS_PREFIX).await?;
        // The definitions are read last, so any that the above belong to is among them.
        self.refresh().await?;
        let defined: HashSet<Uuid> = self.all().iter().map(|subscriber| subscriber.id()).collect();

        for list in lists {
            match list.kind {
                _ if !defined.contains(&list.subscriber) => {
                    (store as &dyn ListStore).remove_range(list, ALL_POSITIONS).await?;
                }
                ListKind::Kept if is_thorough => _ = self.clear_delivered(list.subscriber).await?,
                ListKind::Attempts if is_thorough => {
                    self.context.attempts.trim(list.subscriber).await?
                }
                _ => {}
            }
        }
        // DeliveryProgress is written just before its definition, so a new one is left alone.
        let made_long_ago = |id: &Uuid| {
            let made = id.get_timestamp().map_or(0, |made| made.to_unix().0);
            made + SWEEP_INTERVAL.as_secs() < Timestamp::now().as_second().unsigned_abs()
        };
        let ids =
            with_progress.iter().filter_map(|(key, _)| key[PROGRESS_PREFIX.len()..].parse().ok());
        let left_over: Vec<Uuid> =
            ids.filter(|id| !defined.contains(id) && made_long_ago(id)).collect();
        for id in left_over {
            store.delete_state(&progress_key(id)).await?;
        }
        Ok(())
    }
}
