//! Lets an erasure read and remove alerts' keys, because a key may name a person.

use std::sync::Arc;

use super::stored::{AlertState, PROGRESS_PREFIX};
use crate::{
    event::{Entry, Seq, json},
    storage::{Result, StateStore, StoreError, log::Checkpoint},
};

/// Gives access to the keys in one alert's stored progress.
pub struct StoredKeys {
    checkpoint: Checkpoint,
    progress: AlertState,
}

/// Returns the name of every alert that has progress in the store.
pub async fn names(store: &dyn StateStore) -> Result<Vec<String>> {
    let stored = store.state_versions(PROGRESS_PREFIX).await?.into_iter();
    Ok(stored.map(|(key, _)| key[PROGRESS_PREFIX.len()..].into()).collect())
}

impl StoredKeys {
    pub async fn load(store: Arc<dyn StateStore>, name: &str) -> Result<Self> {
        let mut checkpoint = Checkpoint::new(store, &AlertState::key(name));
        let progress = match checkpoint.refresh().await {
            Err(StoreError::Damaged(_)) => {
                let cause =
                    format!("the alert {name}. It is enough to put it again, or to delete it");
                return Err(StoreError::Damaged(cause));
            }
            progress => progress?.unwrap_or_default(),
        };
        Ok(Self { progress, checkpoint })
    }

    /// Returns the tracked keys and the keys of pending changes, each with the seq of an entry that
    /// had the key. A key may appear more than once.
    pub fn keys(&self) -> Vec<(String, Seq)> {
        let pending = self.progress.pending.iter().map(|change| (&*change.key, change.cause));
        self.progress.tracker.keys().chain(pending).map(|(key, seq)| (key.into(), seq)).collect()
    }

    /// Removes `keys` from the stored progress, without resolving the keys that are firing. If the
    /// alert has saved meanwhile, the removal is repeated on the newer progress.
    pub async fn forget(mut self, keys: &[String]) -> Result<()> {
        while !keys.is_empty() && !self.progress.id.is_nil() {
            keys.iter().for_each(|key| self.progress.tracker.forget(key));
            self.progress.pending.retain(|change| !keys.contains(&change.key));
            let Some(theirs) = self.checkpoint.save(json::to_string(&self.progress)).await? else {
                break;
            };
            self.progress = theirs;
        }
        Ok(())
    }
}

/// Returns the key that an alert's event reports, and the seq of the entry that caused the event.
/// Returns `None` if the event has no key.
pub fn key_of(event: &Entry) -> Option<(String, Seq)> {
    let ([key], [cause]) =
        (event.raw.payload.view().pick(["key"]), event.raw.attributes().pick(["cause"]));
    Some((key?.as_str()?.into(), cause?.get().parse().ok()?))
}
