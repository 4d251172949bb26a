//! What an erasure needs of subscribers: the facts that they keep, and the subjects that they name.

use std::sync::Arc;

use super::{ListItem, Progress, Subscribers, definition::change_progress, fact::Content};
use crate::{
    event::{Entry, json::Json},
    storage::Result,
};

/// The entry of a fact that is kept, or is to be sent again.
pub fn entry_of(item: &ListItem) -> Result<Arc<Entry>> {
    Ok(match serde_json::from_str(&item.body)? {
        Content::Entry(entry) => entry,
        Content::Fact(fact) => Arc::new(Entry::of_fact(Json::from(fact).view())),
    })
}

impl Subscribers {
    /// Drops the facts in this node's memory. They are read again when they are needed.
    pub async fn drop_facts(&self) {
        for subscriber in self.all() {
            *subscriber.pulling.lock().await = None;
            subscriber.follower.touch_cache(Progress::drop_facts_from_memory);
            if subscriber.follower.read(|progress| progress.subjects().next().is_some()) {
                // What it has not saved is then there to be found, or gives way to what an erasure has saved.
                subscriber.follower.update(|_| {});
            }
        }
    }

    /// The subjects that any subscriber is behind with.
    pub async fn held_subjects(&self) -> Result<Vec<String>> {
        let stored = self.stored_progress().await?;
        let subjects: std::collections::BTreeSet<_> =
            stored.values().flat_map(Progress::subjects).collect();
        Ok(subjects.into_iter().cloned().collect())
    }

    pub async fn forget_subjects(&self, subjects: &[String]) -> Result<()> {
        for (id, mut progress) in self.stored_progress().await? {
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
