//! An erasure as the store has it: a job while it runs, and then only a count.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    event::{FilterSpec, RecordKey, Seq, json},
    storage::{Result, StateStore, StateValue},
};

const RUNNING_PREFIX: &str = "erasure:";
const DONE_PREFIX: &str = "erased:";
/// All that a backup needs of erasures.
pub const STATE_PREFIXES: [&str; 2] = [RUNNING_PREFIX, DONE_PREFIX];

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Request {
    pub filter: FilterSpec,
    /// It covers what had arrived by then, or was in the log up to `head`.
    pub at: Timestamp,
    pub head: Seq,
}

/// The default is one that is done.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Job {
    pub exists: bool,
    /// It is dropped before the store's files are cleared, since it names what was erased.
    pub request: Option<Request>,
    pub erased: u64,
    pub searched_through: Seq,
    /// The entries that are being erased. They are saved first, since they cannot be found afterwards.
    pub pending: Vec<Seq>,
    /// The records whose versions come next.
    pub records: Vec<RecordKey>,
    /// Hashes of the erased records, whose copies have not been looked for yet.
    pub erased_records: BTreeSet<u64>,
    /// The segments of the index that still tell of erased entries.
    pub segments: BTreeSet<u64>,
    /// What it is waiting for, if it cannot go on.
    #[serde(default)]
    pub held_up_by: Option<String>,
    /// It has erased what the log held while it, or an earlier one, was held up.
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

    /// Oldest first.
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

    /// `None` unless it is running.
    pub async fn load(store: &dyn StateStore, id: Uuid) -> Result<Option<Self>> {
        let stored = store.state_value(&Self::key(id)).await?;
        Ok(stored.map(|stored| serde_json::from_str(&stored.value)).transpose()?)
    }

    /// How many entries it has erased, if it is done.
    pub async fn erased_when_done(store: &dyn StateStore, id: Uuid) -> Result<Option<u64>> {
        let done = store.state_value(&format!("{DONE_PREFIX}{id}")).await?;
        Ok(done.map(|done| serde_json::from_str(&done.value)).transpose()?)
    }
}
