//! A follower's cursor in the store. It is written by compare-and-set, so a node that has lost its
//! lease cannot overwrite a cursor that someone else has moved, or bring back one that is deleted.

use std::sync::Arc;

use crate::{
    event::Seq,
    storage::{Result, StateStore, StateValue},
};

pub(super) struct StoredCursor {
    store: Arc<dyn StateStore>,
    key: String,
    /// As last read or written. A cursor that was never saved has no version, and is at 0.
    version: Option<u64>,
    seq: Seq,
    /// The seqs of later saves whose outcome is unknown. At most one of them can have been applied.
    unanswered: Vec<Seq>,
}

impl StoredCursor {
    pub fn new(store: Arc<dyn StateStore>, key: String) -> Self {
        Self { store, key, version: None, seq: 0, unanswered: Vec::new() }
    }

    pub fn seq(&self) -> Seq {
        self.seq
    }

    fn next_version(&self) -> u64 {
        self.version.map_or(0, |version| version + 1)
    }

    /// Reads the cursor, and returns whether someone else has changed it.
    pub async fn refresh(&mut self) -> Result<bool> {
        let (version, seq) = match self.store.state_value(&self.key).await? {
            Some(stored) => (Some(stored.version), serde_json::from_str(&stored.value)?),
            None => (None, 0),
        };
        if version == self.version {
            return Ok(false);
        }
        let is_own_save = version == Some(self.next_version()) && self.unanswered.contains(&seq);
        self.confirm(version, seq);
        Ok(!is_own_save)
    }

    /// Returns false, and saves nothing, if someone else has changed the cursor.
    pub async fn save(&mut self, seq: Seq) -> Result<bool> {
        while seq != self.seq {
            let version = self.next_version();
            let value = StateValue { key: self.key.clone(), version, value: seq.to_string() };
            if !self.unanswered.contains(&seq) {
                self.unanswered.push(seq);
            }
            if self.store.compare_and_set_state(self.version, value).await? {
                self.confirm(Some(version), seq);
            } else if self.refresh().await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub async fn delete(&mut self) -> Result<()> {
        self.store.delete_state(&self.key).await?;
        self.confirm(None, 0);
        Ok(())
    }

    fn confirm(&mut self, version: Option<u64>, seq: Seq) {
        (self.version, self.seq) = (version, seq);
        self.unanswered.clear();
    }
}
