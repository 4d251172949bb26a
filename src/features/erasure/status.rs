//! Reports the progress of erasures, for `/erasures` and `/stats`.

use serde::Serialize;
use utoipa::ToSchema;
use uuid::Uuid;

use super::job::Job;
use crate::storage::{Result, StateStore};

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ErasureStatus {
    /// `running` or `done`.
    state: &'static str,
    /// The entries so far.
    erased: u64,
    /// What it is waiting for, if it cannot go on.
    #[serde(skip_serializing_if = "Option::is_none")]
    held_up_by: Option<String>,
}

impl ErasureStatus {
    pub async fn load(store: &dyn StateStore, id: Uuid) -> Result<Option<Self>> {
        let Some(Job { erased, mut held_up_by, .. }) = Job::load(store, id).await? else {
            let done = |erased| Self { state: "done", erased, held_up_by: None };
            return Ok(Job::erased_when_done(store, id).await?.map(done));
        };
        let pending = Pending::load(store).await?;
        if let Some(oldest) = pending.oldest.filter(|oldest| *oldest < id) {
            held_up_by = pending
                .held_up_by
                .map(|cause| format!("the erasure {oldest}, which is held up by {cause}"));
        }
        Ok(Some(Self { state: "running", erased, held_up_by }))
    }
}

/// The erasures that are not done.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = PendingErasures)]
pub struct Pending {
    running: usize,
    /// What the oldest is waiting for, if it cannot go on.
    #[schema(required)]
    pub held_up_by: Option<String>,
    #[serde(skip)]
    oldest: Option<Uuid>,
}

impl Pending {
    pub async fn load(store: &dyn StateStore) -> Result<Self> {
        let running = Job::running(store).await?;
        let oldest = running.first().copied();
        let held_up_by = match oldest {
            Some(oldest) => Job::load(store, oldest).await?.and_then(|job| job.held_up_by),
            None => None,
        };
        Ok(Self { running: running.len(), held_up_by, oldest })
    }
}
