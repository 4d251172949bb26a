//! Removes the data of deleted subscribers, and trims old attempts from the delivery logs.

use std::{collections::HashSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::{Instant, timeout_at};
use uuid::Uuid;

use super::{
    Subscribers,
    definition::{ids_with_progress, progress_key},
};
use crate::{
    runtime::outage::TaskError,
    storage::{
        Result,
        lists::{ALL_POSITIONS, ListKind, ListStore},
    },
};

const SWEEP_INTERVAL: Duration = Duration::from_hours(1);
const FIRST_SWEEP: Duration = Duration::from_mins(1);

impl Subscribers {
    pub async fn maintain(self: Arc<Self>) -> Result<(), TaskError> {
        let mut next_sweep = Instant::now() + FIRST_SWEEP;
        loop {
            let is_due = timeout_at(next_sweep, self.wants_sweep.notified()).await.is_err();
            self.remove_leftovers().await?;
            if is_due {
                for id in self.context.store.list_owners(ListKind::Attempts).await? {
                    self.context.attempts.trim(id).await?;
                }
                next_sweep = Instant::now() + SWEEP_INTERVAL;
            }
        }
    }

    /// Removes the lists and the progress that belong to no subscriber.
    async fn remove_leftovers(&self) -> Result<()> {
        let (store, mut lists) = (&*self.context.store, Vec::new());
        for kind in ListKind::ALL {
            lists.extend(store.list_owners(kind).await?.into_iter().map(|owner| kind.of(owner)));
        }
        let with_progress = ids_with_progress(store).await?;
        // The definitions are read last, so they include the owner of every list found above.
        self.refresh().await?;
        let defined: HashSet<Uuid> = self.all().iter().map(|subscriber| subscriber.id()).collect();

        for list in lists.into_iter().filter(|list| !defined.contains(&list.subscriber)) {
            (store as &dyn ListStore).remove_range(list, ALL_POSITIONS).await?;
        }
        // Progress is written just before its definition, so new progress is left alone.
        let made_long_ago = |id: &Uuid| {
            let made = id.get_timestamp().map_or(0, |made| made.to_unix().0);
            made + SWEEP_INTERVAL.as_secs() < Timestamp::now().as_second().unsigned_abs()
        };
        for id in with_progress {
            if !defined.contains(&id) && made_long_ago(&id) {
                store.delete_state(&progress_key(id)).await?;
            }
        }
        Ok(())
    }
}
