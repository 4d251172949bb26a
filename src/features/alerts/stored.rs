//! What the store has of an alert: its progress, and its settings if it was made over HTTP.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Change, Tracker, outages::Intake, uptime::UPTIME_PREFIX};
use crate::{
    event::{Seq, json, time},
    storage::{Result, StateStore, StateValue, Store, StoreError, state},
};

pub(super) const SETTINGS_PREFIX: &str = "alert:";
pub(super) const PROGRESS_PREFIX: &str = "alert-progress:";
/// All that a backup needs of alerts.
pub const STATE_PREFIXES: [&str; 3] = [PROGRESS_PREFIX, SETTINGS_PREFIX, UPTIME_PREFIX];

pub(super) fn settings_key(name: &str) -> String {
    format!("{SETTINGS_PREFIX}{name}")
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct AlertState {
    /// Its events' ids are derived from it. Nil for an alert that has been deleted.
    pub id: Uuid,
    pub cursor: Seq,
    /// What the tracker's keys are of. If that changes, they are forgotten.
    pub subject_matter: String,
    pub tracker: Tracker,
    /// They are saved here before they are appended, so that any node appends the same ones.
    pub pending: Vec<Change>,
}

impl AlertState {
    pub fn key(name: &str) -> String {
        format!("{PROGRESS_PREFIX}{name}")
    }

    pub async fn load(store: &dyn StateStore, name: &str) -> Result<Option<Self>> {
        let stored = store.state_value(&Self::key(name)).await?;
        Ok(stored.map(|stored| serde_json::from_str(&stored.value)).transpose()?)
    }

    /// Has a new or damaged alert start at the head. The version is from the clock, so that a node
    /// that still runs a deleted alert of this name cannot write over it.
    pub async fn create_unless_intact(store: &dyn Store, name: &str) -> Result<()> {
        if let Err(StoreError::Damaged(_)) = Self::load(store, name).await {
            store.delete_state(&Self::key(name)).await?;
        }
        let mut progress =
            Self { id: Uuid::new_v4(), cursor: store.head().await?, ..Self::default() };
        // An outage can begin before the alert has saved anything else.
        progress.tracker.outages.look(time::now().as_millisecond(), Intake::Accepting);
        let value = StateValue {
            key: Self::key(name),
            version: state::latest(),
            value: json::to_string(&progress),
        };
        store.compare_and_set_state(None, value).await.map(drop)
    }
}
