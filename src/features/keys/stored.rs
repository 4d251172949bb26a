//! Keys that were made over HTTP, as the store has them: one value each, which never changes.

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    config::Grant,
    event::json,
    storage::{Result, StateStore, StateValue},
};

pub const PREFIX: &str = "key:";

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

    pub async fn load_all(store: &dyn StateStore) -> Result<Vec<Self>> {
        Ok(store.state(PREFIX).await?.iter().filter_map(Self::parse).collect())
    }

    /// One damaged key must not lock out all the others.
    pub(super) fn parse(stored: &StateValue) -> Option<Self> {
        let damaged = |error: &serde_json::Error| {
            tracing::error!(
                key = stored.key,
                cause = error.to_string(),
                "a stored key is damaged, and does not work"
            );
        };
        serde_json::from_str(&stored.value).inspect_err(damaged).ok()
    }

    pub(super) async fn delete(store: &dyn StateStore, id: Uuid) -> Result<()> {
        store.delete_state(&format!("{PREFIX}{id}")).await
    }

    /// Deletes those that expired before the second that `now` is in.
    pub(super) async fn delete_expired(store: &dyn StateStore, now: Timestamp) -> Result<()> {
        store.delete_state_below(PREFIX, version_at(now)).await
    }
}
