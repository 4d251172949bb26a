//! Lets an erasure reach the data that subscribers hold: the facts in their resend lists, the
//! subjects in their progress, and the errors that quote a fact.

use std::{collections::HashMap, sync::Arc};

use uuid::Uuid;

use super::{
    DeliveryProgress, Subscribers,
    definition::{change_progress, ids_with_progress},
    fact::Content,
    quotes::{QUOTING_QUEUE_ERRORS, without_quote},
};
use crate::{
    event::Entry,
    storage::{
        Result,
        lists::{ListItem, ListKind},
        state::LastError,
    },
};

impl DeliveryProgress {
    /// Returns whether there was anything to cut.
    fn cut_quoting_error(&mut self) -> bool {
        let Some((_, error)) = &mut self.last_error else { return false };
        without_quote(error).map(|cut| *error = cut).is_some()
    }
}

/// Returns the entry of an item in a resend list.
pub fn entry_of(item: &ListItem) -> Result<Arc<Entry>> {
    Ok(serde_json::from_str::<Content>(&item.body)?.entry())
}

impl Subscribers {
    async fn all_stored_progress(&self) -> Result<HashMap<Uuid, DeliveryProgress>> {
        self.stored_progress(&ids_with_progress(&*self.context.store).await?).await
    }

    /// Drops the facts in this node's memory. They are read again when they are needed.
    /// The attempts in memory are written, so that the erasure finds their quotes.
    pub async fn drop_facts(&self) {
        for subscriber in self.all() {
            *subscriber.pulling.lock().await = None;
            subscriber.follower.touch_cache(DeliveryProgress::drop_facts_from_memory);
            let has_cut = subscriber.follower.touch_cache(DeliveryProgress::cut_quoting_error);
            if has_cut || subscriber.follower.read(|progress| progress.subjects().next().is_some())
            {
                // An empty update forces a save. Either the unsaved progress reaches the store,
                // where the erasure can find its subjects and errors, or the save conflicts and
                // this node adopts the progress that the erasure has saved.
                subscriber.follower.update(|_| {});
            }
        }
        // A flush that fails, as on a full disk, drops the attempts, and must not hold the erasure up.
        let _ = self.context.attempts.flush().await;
    }

    /// Cuts the quotes out of the stored last errors and delivery logs.
    pub async fn cut_quoting_errors(&self) -> Result<()> {
        let store = &self.context.store;
        for (id, mut progress) in self.all_stored_progress().await? {
            if progress.cut_quoting_error() {
                change_progress(store.clone(), id, DeliveryProgress::cut_quoting_error).await?;
            }
        }
        for (name, mut last) in LastError::load_all(&**store).await? {
            let quote =
                QUOTING_QUEUE_ERRORS.into_iter().find(|start| last.message.starts_with(start));
            if let Some(start) = quote {
                last.message = start.trim_end_matches(": ").into();
                last.save(&**store, &name).await?;
            }
        }
        for id in store.list_owners(ListKind::Attempts).await? {
            self.context.attempts.cut_quoting_errors(id).await?;
        }
        Ok(())
    }

    /// Returns the subjects that are stored in any subscriber's progress, for lanes that are
    /// behind.
    pub async fn held_subjects(&self) -> Result<Vec<String>> {
        let stored = self.all_stored_progress().await?;
        let subjects: std::collections::BTreeSet<_> =
            stored.values().flat_map(DeliveryProgress::subjects).collect();
        Ok(subjects.into_iter().cloned().collect())
    }

    pub async fn forget_subjects(&self, subjects: &[String]) -> Result<()> {
        for (id, mut progress) in self.all_stored_progress().await? {
            if progress.forget_subjects(subjects) {
                change_progress(self.context.store.clone(), id, |progress| {
                    progress.forget_subjects(subjects)
                })
                .await?;
            }
        }
        Ok(())
    }
}
