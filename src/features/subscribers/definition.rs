//! Subscribers as they are stored: a definition under the name, and progress under an id.
//!
//! One from the file is stored too, but only with what is needed once it has left the file: its
//! selection, so that retention keeps its facts, and its secret, which signs for a day after a change.

use jiff::{SignedDuration, Timestamp};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use uuid::Uuid;

use super::DeliveryProgress;
use crate::{
    config::SubscriberSpec,
    event::json,
    storage::{Result, StateStore, StateValue, log::Checkpoint},
};

pub(super) const DEFINITION_PREFIX: &str = "subscriber:";
pub(super) const PROGRESS_PREFIX: &str = "progress:";
const SECRET_OVERLAP: SignedDuration = SignedDuration::from_hours(24);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Definition {
    pub id: Uuid,
    pub(super) is_from_file: bool,
    pub(super) settings: Map<String, Value>,
    /// With the time until which it still signs.
    pub(super) previous_secret: Option<(String, Timestamp)>,
}

/// A subscriber in a backup.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub name: String,
    pub definition: Definition,
    pub progress: DeliveryProgress,
}

pub(super) fn progress_key(id: Uuid) -> String {
    format!("{PROGRESS_PREFIX}{id}")
}

impl Definition {
    pub(super) fn new(settings: Map<String, Value>, is_from_file: bool) -> Self {
        Self { id: Uuid::now_v7(), is_from_file, settings, previous_secret: None }
    }

    pub(super) fn of_file(spec: &SubscriberSpec) -> Self {
        let given = &spec.settings;
        let settings = [
            ("handler", json!(given.handler)),
            ("filter", json!(given.filter)),
            ("bindings", json!(given.bindings)),
            ("ordered", json!(given.ordered)),
            ("secret", json!(given.secret.as_ref().map(ExposeSecret::expose_secret))),
        ];
        let given = settings.into_iter().filter(|(_, value)| !value.is_null());
        Self::new(given.map(|(name, value)| (name.into(), value)).collect(), true)
    }

    pub(super) fn secret(&self) -> Option<&str> {
        self.settings.get("secret")?.as_str()
    }

    /// These settings, for the subscriber that `old` defines.
    pub(super) fn replacing(self, old: &Self) -> Self {
        let now = Timestamp::now();
        let previous_secret = match old.secret() {
            Some(old) if Some(old) != self.secret() => {
                now.checked_add(SECRET_OVERLAP).ok().map(|until| (old.to_owned(), until))
            }
            _ => old.previous_secret.clone().filter(|(_, until)| now < *until),
        };
        Self { id: old.id, previous_secret, ..self }
    }

    /// With its version.
    pub async fn load(store: &dyn StateStore, name: &str) -> Result<Option<(Self, u64)>> {
        let stored = store.state_value(&format!("{DEFINITION_PREFIX}{name}")).await?;
        stored.map(|stored| Ok((serde_json::from_str(&stored.value)?, stored.version))).transpose()
    }

    /// Returns false if the stored one no longer has the version `expected`. Any save, even of the
    /// same definition, has every node look at the subscriber again.
    pub(super) async fn save(
        &self,
        store: &dyn StateStore,
        name: &str,
        expected: Option<u64>,
    ) -> Result<bool> {
        // By the clock, so that a new subscriber does not repeat the version of a deleted one.
        let version =
            crate::storage::state::latest().max(expected.map_or(0, |version| version + 1));
        let key = format!("{DEFINITION_PREFIX}{name}");
        store
            .compare_and_set_state(
                expected,
                StateValue { key, version, value: json::to_string(self) },
            )
            .await
    }

    /// Returns false if the name is taken. The progress comes first, so a definition always has one.
    pub(super) async fn create(
        &self,
        store: &dyn StateStore,
        name: &str,
        progress: &DeliveryProgress,
    ) -> Result<bool> {
        let key = progress_key(self.id);
        store
            .advance_state(StateValue {
                key: key.clone(),
                version: 0,
                value: json::to_string(progress),
            })
            .await?;
        let is_created = self.save(store, name, None).await?;
        if !is_created {
            store.delete_state(&key).await?;
        }
        Ok(is_created)
    }
}

pub(super) async fn load_progress(store: &dyn StateStore, id: Uuid) -> Result<DeliveryProgress> {
    match store.state_value(&progress_key(id)).await? {
        Some(stored) => Ok(serde_json::from_str(&stored.value)?),
        None => Ok(DeliveryProgress::default()),
    }
}

/// Changes the stored progress, whoever else is working on it. `change` says whether it did anything.
pub(super) async fn change_progress(
    store: std::sync::Arc<dyn StateStore>,
    id: Uuid,
    change: impl Fn(&mut DeliveryProgress) -> bool,
) -> Result<()> {
    let mut checkpoint = Checkpoint::new(store, &progress_key(id));
    let mut stored: Option<DeliveryProgress> = checkpoint.refresh().await?;
    while let Some(mut progress) = stored.filter(|progress| progress.exists)
        && change(&mut progress)
    {
        stored = checkpoint.save(json::to_string(&progress)).await?;
    }
    Ok(())
}

impl Saved {
    /// The secrets of subscribers from the file stay out of a backup.
    pub async fn load_all(store: &dyn StateStore) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for stored in store.state(DEFINITION_PREFIX).await? {
            let mut definition: Definition = serde_json::from_str(&stored.value)?;
            if definition.is_from_file {
                definition.settings.remove("secret");
                definition.previous_secret = None;
            }
            let (name, progress) = (
                stored.key[DEFINITION_PREFIX.len()..].into(),
                load_progress(store, definition.id).await?,
            );
            all.push(Self { name, definition, progress });
        }
        all.retain(|saved| saved.progress.exists);
        Ok(all)
    }

    pub async fn restore(&self, store: &dyn StateStore) -> Result<()> {
        store.delete_state(&format!("{DEFINITION_PREFIX}{}", self.name)).await?;
        self.definition.create(store, &self.name, &self.progress).await.map(drop)
    }
}
