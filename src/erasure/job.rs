//! An erasure as the store has it: a job while it runs, and then only a count.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    event::{FilterSpec, Seq, json},
    records::RecordKey,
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

    pub async fn oldest(store: &dyn StateStore) -> Result<Option<Uuid>> {
        let running = store.state_versions(RUNNING_PREFIX).await?;
        Ok(running.iter().filter_map(|(key, _)| key[RUNNING_PREFIX.len()..].parse().ok()).min())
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

    /// Whether it is done, and how many entries it has erased.
    pub async fn status(store: &dyn StateStore, id: Uuid) -> Result<Option<(bool, u64)>> {
        if let Some(running) = store.state_value(&Self::key(id)).await? {
            return Ok(Some((false, serde_json::from_str::<Self>(&running.value)?.erased)));
        }
        let done = store.state_value(&format!("{DONE_PREFIX}{id}")).await?;
        done.map(|done| Ok((true, serde_json::from_str(&done.value)?))).transpose()
    }
}
