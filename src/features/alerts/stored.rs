//! Defines how an alert is stored: its progress, and also its settings if it was made over HTTP.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Change, Tracker, outages::Intake, uptime::UPTIME_PREFIX};
use crate::{
    event::{Seq, json, time},
    storage::{Result, StateStore, StateValue, Store, StoreError, state},
};

pub const SETTINGS_PREFIX: &str = "alert:";
pub const PROGRESS_PREFIX: &str = "alert-progress:";
/// A backup must include the state keys with these prefixes in order to restore alerts.
pub const STATE_PREFIXES: [&str; 3] = [PROGRESS_PREFIX, SETTINGS_PREFIX, UPTIME_PREFIX];

pub(super) fn settings_key(name: &str) -> String {
    format!("{SETTINGS_PREFIX}{name}")
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct AlertState {
    /// The ids of the alert's events are derived from this id. The id is nil if the store has no
    /// progress for the alert, as after a delete.
    pub id: Uuid,
    pub cursor: Seq,
    /// The settings that give the tracker's keys their meaning, as JSON: the filter, `by`, and
    /// whether the alert watches for silence. If these settings change, the tracker is reset.
    pub subject_matter: String,
    pub tracker: Tracker,
    /// The changes whose events may not be in the log yet. A change is saved here before its event
    /// is appended, so that a node that takes over appends the same event.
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

    /// Creates progress that starts at the head of the log, unless the store already has readable
    /// progress for the alert. The version comes from the clock, so that a node that still runs a
    /// deleted alert of this name cannot overwrite the new progress.
    pub async fn create_unless_intact(store: &dyn Store, name: &str) -> Result<()> {
        if let Err(StoreError::Damaged(_)) = Self::load(store, name).await {
            store.delete_state(&Self::key(name)).await?;
        }
        let mut progress =
            Self { id: Uuid::new_v4(), cursor: store.head().await?, ..Self::default() };
        // The outage record starts now, so that an outage is noticed even if it begins before the
        // alert's first save.
        progress.tracker.outages.look(time::now().as_millisecond(), Intake::Accepting);
        let value = StateValue {
            key: Self::key(name),
            version: state::latest(),
            value: json::to_string(&progress),
        };
        store.compare_and_set_state(None, value).await.map(drop)
    }
}
