//! Stores a follower's progress by compare-and-set, so a node that has lost its lease cannot
//! overwrite another writer's change, or bring back deleted progress.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

use crate::storage::{Result, SaveOutcome, StateStore, StateValue};

pub struct Checkpoint {
    store: Arc<dyn StateStore>,
    key: String,
    /// The stored version as last read or written, or `None` if no progress was stored.
    version: Option<u64>,
    /// The hashes of the saves since `version` whose outcome is unknown. At most one of these saves
    /// can have succeeded, and `refresh` must not mistake it for another writer's change.
    unanswered: Vec<u64>,
}

impl Checkpoint {
    pub fn new(store: Arc<dyn StateStore>, key: &str) -> Self {
        Self { store, key: key.into(), version: None, unanswered: Vec::new() }
    }

    fn next_version(&self) -> u64 {
        self.version.map_or(0, |version| version + 1)
    }

    /// Returns the stored progress if another writer has changed it. Deleted progress is returned
    /// as `P::default()`.
    pub async fn refresh<P: DeserializeOwned + Default>(&mut self) -> Result<Option<P>> {
        let stored = self.store.state_value(&self.key).await?;
        let version = stored.as_ref().map(|stored| stored.version);
        if version == self.version {
            return Ok(None);
        }
        let theirs = match stored {
            Some(stored) if self.is_own_save(&stored) => None,
            Some(stored) => Some(serde_json::from_str(&stored.value)?),
            None => Some(P::default()),
        };
        self.confirm(version);
        Ok(theirs)
    }

    /// Saves `json` and returns `None`. If another writer has changed the progress, nothing is
    /// saved, and that writer's progress is returned.
    pub async fn save<P: DeserializeOwned + Default>(&mut self, json: String) -> Result<Option<P>> {
        let hash = xxh3_64(json.as_bytes());
        loop {
            let version = self.next_version();
            let value = StateValue { key: self.key.clone(), version, value: json.clone() };
            self.unanswered.push(hash);
            if self.store.compare_and_set_state(self.version, value).await? == SaveOutcome::Saved {
                self.confirm(Some(version));
                return Ok(None);
            }
            self.unanswered.pop();
            if let Some(theirs) = self.refresh().await? {
                return Ok(Some(theirs));
            }
        }
    }

    fn is_own_save(&self, stored: &StateValue) -> bool {
        stored.version == self.next_version()
            && self.unanswered.contains(&xxh3_64(stored.value.as_bytes()))
    }

    fn confirm(&mut self, version: Option<u64>) {
        self.version = version;
        self.unanswered.clear();
    }
}
