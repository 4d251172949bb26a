//! What an erasure needs of alerts, whose keys may name a person.

use std::sync::Arc;

use super::stored::{AlertState, PROGRESS_PREFIX};
use crate::{
    event::{Entry, Seq, json},
    storage::{Result, StateStore, StoreError, log::Checkpoint},
};

/// One alert's stored keys.
pub struct StoredKeys {
    checkpoint: Checkpoint,
    progress: AlertState,
}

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

    /// Each with the seq of an entry that had it.
    pub fn keys(&self) -> Vec<(String, Seq)> {
        let pending = self.progress.pending.iter().map(|change| (&*change.key, change.cause));
        self.progress.tracker.keys().chain(pending).map(|(key, seq)| (key.into(), seq)).collect()
    }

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

/// The key of an alert's event, and the seq of the entry that caused it.
pub fn key_of(event: &Entry) -> Option<(String, Seq)> {
    let ([key], [cause]) =
        (event.raw.payload.view().pick(["key"]), event.raw.attributes().pick(["cause"]));
    Some((key?.as_str()?.into(), cause?.get().parse().ok()?))
}
