//! Defines how an erasure is stored: as a `Job` while it runs, and afterwards only as the number of
//! entries that it erased.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    event::{FilterSpec, RecordKey, Seq, json},
    storage::{Result, StateStore, StateValue},
};

pub const RUNNING_PREFIX: &str = "erasure:";
pub const DONE_PREFIX: &str = "erased:";
/// A backup must include the state keys with these prefixes in order to restore erasures.
pub const STATE_PREFIXES: [&str; 2] = [RUNNING_PREFIX, DONE_PREFIX];

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Request {
    pub filter: FilterSpec,
    /// The time of the request. The erasure covers the events that were received by this time, and
    /// the entries that were in the log up to `head`.
    pub at: Timestamp,
    pub head: Seq,
}

/// The progress of a running erasure. A job that is no longer in the store loads as the default
/// value, whose `exists` is false.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Job {
    pub exists: bool,
    /// The request is removed from the job before the store's files are scrubbed, because its
    /// filter may name the person whose data was erased.
    pub request: Option<Request>,
    pub erased: u64,
    pub searched_through: Seq,
    /// The seqs of the entries that are being erased. The seqs are saved first, because after a
    /// crash the filter would no longer find an entry that was already erased.
    pub pending: Vec<Seq>,
    /// The records that the search has found, and whose versions have yet to be erased.
    pub records: Vec<RecordKey>,
    /// Hashes of the erased records' keys. They identify copies of any version of those records,
    /// including versions that the filter does not match.
    pub erased_records: BTreeSet<u64>,
    /// The index segments that still contain values from erased entries, and must be rebuilt.
    pub segments: BTreeSet<u64>,
    /// Says what the erasure is waiting for, if it is held up.
    #[serde(default)]
    pub held_up_by: Option<String>,
    /// This is true once `Run::erase_ahead` has run for this erasure. That happens while this
    /// erasure or an earlier erasure is held up.
    #[serde(default)]
    pub has_erased_ahead: bool,
}

impl Job {
    pub fn key(id: Uuid) -> String {
        format!("{RUNNING_PREFIX}{id}")
    }

    pub async fn create(store: &dyn StateStore, request: Request) -> Result<Uuid> {
        let (id, job) =
            (Uuid::now_v7(), Self { exists: true, request: Some(request), ..Self::default() });
        store
            .advance_state(StateValue {
                key: Self::key(id),
                version: 0,
                value: json::to_string(&job),
            })
            .await?;
        Ok(id)
    }

    /// Returns the ids of the erasures that are not done, oldest first.
    pub async fn running(store: &dyn StateStore) -> Result<BTreeSet<Uuid>> {
        let running = store.state_versions(RUNNING_PREFIX).await?;
        Ok(running.iter().filter_map(|(key, _)| key[RUNNING_PREFIX.len()..].parse().ok()).collect())
    }

    pub async fn finish(store: &dyn StateStore, id: Uuid, erased: u64) -> Result<()> {
        store
            .advance_state(StateValue {
                key: format!("{DONE_PREFIX}{id}"),
                version: 0,
                value: erased.to_string(),
            })
            .await?;
        store.delete_state(&Self::key(id)).await
    }

    /// Returns `None` unless the erasure is running.
    pub async fn load(store: &dyn StateStore, id: Uuid) -> Result<Option<Self>> {
        let stored = store.state_value(&Self::key(id)).await?;
        Ok(stored.map(|stored| serde_json::from_str(&stored.value)).transpose()?)
    }

    /// Returns how many entries the erasure has erased, or `None` unless the erasure is done.
    pub async fn erased_when_done(store: &dyn StateStore, id: Uuid) -> Result<Option<u64>> {
        let done = store.state_value(&format!("{DONE_PREFIX}{id}")).await?;
        Ok(done.map(|done| serde_json::from_str(&done.value)).transpose()?)
    }
}
