//! Keys that were made over HTTP, as the store has them: one value each, which never changes, and a
//! journal of the latest ids that were added or removed.

use std::collections::VecDeque;

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    config::Grant,
    event::json,
    storage::{Result, StateStore, StateValue},
};

const PREFIX: &str = "key:";
const JOURNAL: &str = "key-journal";
const JOURNAL_LENGTH: usize = 64;

/// A stored key is random, so a fast hash is enough. Looking a key up by its hash also means that
/// timing reveals nothing about it.
pub(super) fn hash(secret: &str) -> String {
    hex::encode(digest(&SHA256, secret.as_bytes()))
}

/// Its serialized form is also a line of a backup.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoredKey {
    pub(super) id: Uuid,
    pub(super) hash: String,
    pub(super) grant: Grant,
    pub(super) created_at: Timestamp,
    pub(super) expires_at: Option<Timestamp>,
}

fn version_at(time: Timestamp) -> u64 {
    time.as_second().unsigned_abs()
}

impl StoredKey {
    /// Its version is its expiry, so that one call removes all that have expired.
    pub async fn save(&self, store: &dyn StateStore) -> Result<()> {
        let (key, value) = (format!("{PREFIX}{}", self.id), json::to_string(self));
        let version = version_at(self.expires_at.unwrap_or(Timestamp::MAX));
        store.advance_state(StateValue { key, version, value }).await
    }

    pub(super) async fn load(store: &dyn StateStore, id: &str) -> Result<Option<Self>> {
        let stored = store.state_value(&format!("{PREFIX}{id}")).await?;
        Ok(stored.and_then(|stored| Self::parse(&stored)))
    }

    pub async fn load_all(store: &dyn StateStore) -> Result<Vec<Self>> {
        Ok(store.state(PREFIX).await?.iter().filter_map(Self::parse).collect())
    }

    /// One damaged key must not lock out all the others.
    fn parse(stored: &StateValue) -> Option<Self> {
        let damaged = |error: &serde_json::Error| {
            tracing::error!(
                key = stored.key,
                cause = error.to_string(),
                "a stored key is damaged, and does not work"
            );
        };
        serde_json::from_str(&stored.value).inspect_err(damaged).ok()
    }

    pub(super) async fn ids(store: &dyn StateStore) -> Result<Vec<String>> {
        let stored = store.state_versions(PREFIX).await?.into_iter();
        Ok(stored.map(|(key, _)| key[PREFIX.len()..].into()).collect())
    }

    pub(super) async fn delete(store: &dyn StateStore, id: Uuid) -> Result<()> {
        store.delete_state(&format!("{PREFIX}{id}")).await
    }

    /// Deletes those that expired before the second that `now` is in.
    pub(super) async fn delete_expired(store: &dyn StateStore, now: Timestamp) -> Result<()> {
        store.delete_state_below(PREFIX, version_at(now)).await
    }
}

/// Lets a node follow any number of keys with one small read.
#[derive(Default)]
pub(super) struct Journal {
    /// The number of changes so far.
    pub version: u64,
    /// Newest first.
    ids: VecDeque<String>,
}

impl Journal {
    pub async fn load(store: &dyn StateStore) -> Result<Self> {
        let Some(StateValue { version, value, .. }) = store.state_value(JOURNAL).await? else {
            return Ok(Self::default());
        };
        Ok(Self { version, ids: serde_json::from_str(&value)? })
    }

    /// The ids that have changed since `version`, if the journal reaches back that far.
    pub fn changed_since(mut self, version: u64) -> Option<Vec<String>> {
        let count = usize::try_from(self.version.checked_sub(version)?).ok()?;
        (count <= self.ids.len()).then(|| self.ids.drain(..count).collect())
    }

    pub async fn record(store: &dyn StateStore, id: Uuid) -> Result<()> {
        loop {
            let Self { version, mut ids } = Self::load(store).await?;
            ids.push_front(id.into());
            ids.truncate(JOURNAL_LENGTH);
            let next = StateValue {
                key: JOURNAL.into(),
                version: version + 1,
                value: json::to_string(&ids),
            };
            if store.compare_and_set_state((version > 0).then_some(version), next).await? {
                return Ok(());
            }
        }
    }
}
