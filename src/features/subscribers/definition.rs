//! A subscriber is stored as a definition under its name, and as progress under its id.
//!
//! A subscriber from the configuration file is stored too, but only with the settings that are
//! needed after the file changes: its selection, so that retention keeps its facts, and its secret,
//! which still signs for a day after it is replaced.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json, value::RawValue};
use uuid::Uuid;

use super::DeliveryProgress;
use crate::{
    config::SubscriberSpec,
    event::{Seq, json},
    storage::{
        Result, SaveOutcome, StateStore, StateValue, Store, StoreError, log::Checkpoint, state,
    },
};

pub const DEFINITION_PREFIX: &str = "subscriber:";
pub const PROGRESS_PREFIX: &str = "progress:";
const SECRET_OVERLAP: SignedDuration = SignedDuration::from_hours(24);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Definition {
    pub id: Uuid,
    pub(super) is_from_file: bool,
    pub(super) settings: Map<String, Value>,
    /// The secret that was replaced, and the time until which it still signs requests.
    pub(super) previous_secret: Option<(String, Timestamp)>,
    /// When the settings were last stored while the subscriber was failing. Whichever node works on
    /// the subscriber then ends its pauses, since the new settings may have fixed the cause.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) retry_asked_at: Option<Timestamp>,
    /// The head when the settings last changed. A wider filter applies to the entries after this
    /// seq.
    #[serde(default)]
    pub(super) changed_at: Seq,
    /// Why and when Throughline has disabled the webhook, until someone enables it again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) disabled: Option<(String, Timestamp)>,
}

/// A subscriber in a backup.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub name: String,
    pub definition: Definition,
    /// The progress is kept as raw JSON, since the migration reads members that only format 2 has.
    progress: Box<RawValue>,
}

pub(super) fn progress_key(id: Uuid) -> String {
    format!("{PROGRESS_PREFIX}{id}")
}

pub(super) fn is_webhook(settings: &Map<String, Value>) -> bool {
    settings.get("handler").is_some_and(|handler| handler == "webhook")
}

impl Definition {
    pub(super) fn new(settings: Map<String, Value>) -> Self {
        Self {
            id: Uuid::now_v7(),
            is_from_file: false,
            settings,
            previous_secret: None,
            retry_asked_at: None,
            changed_at: 0,
            disabled: None,
        }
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
        let settings = given.map(|(name, value)| (name.into(), value)).collect();
        Self { is_from_file: true, ..Self::new(settings) }
    }

    /// Parses a stored definition, and leaves out any secrets from the configuration file.
    pub fn for_backup(stored: &str) -> Result<Self> {
        let mut definition: Self = serde_json::from_str(stored)?;
        if definition.is_from_file {
            definition.settings.remove("secret");
            definition.previous_secret = None;
        }
        Ok(definition)
    }

    pub(super) fn secret(&self) -> Option<&str> {
        self.settings.get("secret")?.as_str()
    }

    /// Returns these settings as the next definition of the subscriber that `old` defines.
    pub(super) async fn replacing(self, old: &Self, store: &dyn Store) -> Result<Self> {
        let now = Timestamp::now();
        let progress = load_progress(store, old.id).await?;
        let is_pausing = progress.is_failing() || progress.paused_until > Some(now);
        let retry_asked_at = if is_pausing { Some(now) } else { old.retry_asked_at };
        let previous_secret = match old.secret() {
            Some(old) if Some(old) != self.secret() => {
                now.checked_add(SECRET_OVERLAP).ok().map(|until| (old.to_owned(), until))
            }
            _ => old.previous_secret.clone().filter(|(_, until)| now < *until),
        };
        let changed_at =
            if self.settings == old.settings { old.changed_at } else { store.head().await? };
        let stays_off = self.is_from_file || self.settings.get("enabled") == Some(&false.into());
        let disabled = old.disabled.clone().filter(|_| is_webhook(&self.settings) && stays_off);
        Ok(Self { id: old.id, previous_secret, retry_asked_at, changed_at, disabled, ..self })
    }

    /// Loads a definition and its stored version.
    pub async fn load(store: &dyn StateStore, name: &str) -> Result<Option<(Self, u64)>> {
        let stored = store.state_value(&format!("{DEFINITION_PREFIX}{name}")).await?;
        stored.map(|stored| Ok((serde_json::from_str(&stored.value)?, stored.version))).transpose()
    }

    /// Stores the definition, if the stored one still has the version `expected`.
    pub(super) async fn save(
        &self,
        store: &dyn StateStore,
        name: &str,
        expected: Option<u64>,
    ) -> Result<SaveOutcome> {
        let version = state::version_after(expected);
        let key = format!("{DEFINITION_PREFIX}{name}");
        store
            .compare_and_set_state(
                expected,
                StateValue { key, version, value: json::to_string(self) },
            )
            .await
    }

    /// Stores a new subscriber. A conflict means that the name is taken. The progress is stored
    /// first, so that a definition never lacks its progress.
    pub(super) async fn create(
        &self,
        store: &dyn StateStore,
        name: &str,
        progress: &impl Serialize,
    ) -> Result<SaveOutcome> {
        let key = progress_key(self.id);
        store
            .advance_state(StateValue {
                key: key.clone(),
                version: 0,
                value: json::to_string(progress),
            })
            .await?;
        let outcome = self.save(store, name, None).await?;
        if outcome == SaveOutcome::Conflict {
            store.delete_state(&key).await?;
        }
        Ok(outcome)
    }
}

pub(super) async fn load_progress(store: &dyn StateStore, id: Uuid) -> Result<DeliveryProgress> {
    match store.state_value(&progress_key(id)).await? {
        Some(stored) => Ok(serde_json::from_str(&stored.value)?),
        None => Ok(DeliveryProgress::default()),
    }
}

pub(super) async fn ids_with_progress(store: &dyn StateStore) -> Result<Vec<Uuid>> {
    let stored = store.state_versions(PROGRESS_PREFIX).await?;
    Ok(stored.iter().filter_map(|(key, _)| key[PROGRESS_PREFIX.len()..].parse().ok()).collect())
}

/// The stored progress of several subscribers, by id. Each subscriber has its own result, so that
/// damaged progress does not fail the other subscribers.
pub(super) type StoredProgress = HashMap<Uuid, Result<DeliveryProgress>>;

pub(super) async fn load_each_progress(
    store: &dyn StateStore,
    ids: &[Uuid],
) -> Result<StoredProgress> {
    let keys: HashMap<String, Uuid> = ids.iter().map(|id| (progress_key(*id), *id)).collect();
    let stored = store.state_values(PROGRESS_PREFIX, &Vec::from_iter(keys.keys().cloned())).await?;
    let mut each: StoredProgress =
        ids.iter().map(|id| (*id, Ok(DeliveryProgress::default()))).collect();
    for StateValue { key, value, .. } in stored {
        if let Some(id) = keys.get(&key) {
            each.insert(*id, serde_json::from_str(&value).map_err(Into::into));
        }
    }
    Ok(each)
}

/// Changes the stored progress by compare-and-set, and retries after a conflict. `change` returns
/// whether it changed anything. The progress of a deleted subscriber is left alone.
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

/// Fits a subscriber's stored progress to a restored log that ends at `head`.
pub fn restored_progress(stored: &str, head: Seq) -> Result<String> {
    let mut progress: DeliveryProgress = serde_json::from_str(stored)?;
    progress.limit_to(head);
    progress.skip_lost_loans();
    Ok(json::to_string(&progress))
}

/// Keeps the loans of a branch apart from those that its parent made after a disk snapshot.
pub async fn skip_lost_loans(store: std::sync::Arc<dyn StateStore>) -> Result<()> {
    let skip = |progress: &mut DeliveryProgress| {
        progress.skip_lost_loans();
        true
    };
    for id in ids_with_progress(&*store).await? {
        match change_progress(store.clone(), id, skip).await {
            Err(StoreError::Damaged(_)) => {}
            changed => changed?,
        }
    }
    Ok(())
}

impl Saved {
    /// Loads every subscriber for a backup. Secrets from the configuration file are left out.
    pub async fn load_all(store: &dyn StateStore) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for stored in store.state(DEFINITION_PREFIX).await? {
            let definition = Definition::for_backup(&stored.value)?;
            if let Some(progress) = store.state_value(&progress_key(definition.id)).await? {
                let name = stored.key[DEFINITION_PREFIX.len()..].into();
                all.push(Self {
                    name,
                    definition,
                    progress: RawValue::from_string(progress.value)?,
                });
            }
        }
        Ok(all)
    }

    /// `head` is the last seq of the restored log, which may have lost its end.
    pub async fn restore(self, store: &dyn StateStore, head: Seq) -> Result<()> {
        let restored = restored_progress(self.progress.get(), head)?;
        // The members that only format 2 has stay, for the migration.
        let mut progress: Map<String, Value> = serde_json::from_str(self.progress.get())?;
        progress.extend(serde_json::from_str::<Map<String, Value>>(&restored)?);
        store.delete_state(&format!("{DEFINITION_PREFIX}{}", self.name)).await?;
        self.definition.create(store, &self.name, &progress).await.map(drop)
    }
}
