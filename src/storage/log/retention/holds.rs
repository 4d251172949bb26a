//! A hold says in which range of seqs retention has kept entries for one subscriber.
//!
//! The entries stay in the log, once, however many subscribers are owed them. Below the retention
//! mark, a subscriber reads only within its own hold.

use std::{collections::HashMap, ops::RangeInclusive};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    event::{MAX_SEQ, Seq, json},
    storage::{Result, SaveOutcome, StateStore, StateValue, state},
};

/// The id of the subscriber follows this prefix in a hold's key.
pub const HOLD_PREFIX: &str = "hold:";

/// Its serialized form is part of the stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hold {
    /// The subscriber's name, for the fault of a full disk.
    pub name: String,
    pub first: Seq,
    pub last: Seq,
    /// An estimate of the size of the kept entries, as JSON.
    pub bytes: u64,
}

fn key(owner: Uuid) -> String {
    format!("{HOLD_PREFIX}{owner}")
}

impl Hold {
    /// Stands in for a hold that is damaged. A hold that is too wide loses nothing.
    pub fn up_to(last: Seq) -> Self {
        Self { name: "(unknown)".into(), first: 1, last, bytes: 0 }
    }

    fn parse(stored: &StateValue) -> Self {
        serde_json::from_str(&stored.value).unwrap_or_else(|_| Self::up_to(MAX_SEQ))
    }

    pub fn to_state(&self, owner: Uuid, version: u64) -> StateValue {
        StateValue { key: key(owner), version, value: json::to_string(self) }
    }

    pub fn seqs(&self) -> RangeInclusive<Seq> {
        self.first..=self.last
    }

    pub async fn load(store: &dyn StateStore, owner: Uuid) -> Result<Option<Self>> {
        Ok(store.state_value(&key(owner)).await?.as_ref().map(Self::parse))
    }

    pub async fn load_all(store: &dyn StateStore) -> Result<HashMap<Uuid, Self>> {
        let mut holds = HashMap::new();
        for stored in store.state(HOLD_PREFIX).await? {
            if let Ok(owner) = stored.key[HOLD_PREFIX.len()..].parse() {
                holds.insert(owner, Self::parse(&stored));
            }
        }
        Ok(holds)
    }

    /// Widens the owner's hold to include `added`. Adding the same range again changes nothing.
    pub async fn extend(store: &dyn StateStore, owner: Uuid, added: Self) -> Result<()> {
        let widen = |old: Option<Self>| {
            let Some(old) = old else { return Some(added.clone()) };
            let is_new = added.last > old.last || added.first < old.first;
            let bytes = old.bytes + if is_new { added.bytes } else { 0 };
            let (first, last) = (old.first.min(added.first), old.last.max(added.last));
            Some(Self { first, last, bytes, ..old })
        };
        Self::change(store, owner, widen).await
    }

    /// Takes the seqs up to `through` out of the owner's hold, and deletes a hold that is then empty.
    pub(super) async fn release(store: &dyn StateStore, owner: Uuid, through: Seq) -> Result<()> {
        let narrow = |old: Option<Self>| {
            let old = old.filter(|old| old.last > through)?;
            let first = old.first.max(through + 1);
            let share_left = (old.last + 1 - first) as f64 / (old.last + 1 - old.first) as f64;
            Some(Self { first, bytes: (old.bytes as f64 * share_left) as u64, ..old })
        };
        Self::change(store, owner, narrow).await
    }

    /// Replaces the stored hold by compare-and-set, since any node may run retention.
    async fn change(
        store: &dyn StateStore,
        owner: Uuid,
        change: impl Fn(Option<Self>) -> Option<Self>,
    ) -> Result<()> {
        loop {
            let stored = store.state_value(&key(owner)).await?;
            let expected = stored.as_ref().map(|stored| stored.version);
            let Some(new) = change(stored.as_ref().map(Self::parse)) else {
                // A hold that another node has extended meanwhile has a higher version, and stays.
                let above = expected.map_or(0, |version| version + 1);
                return store.delete_state_below(&key(owner), above).await;
            };
            let value = new.to_state(owner, state::version_after(expected));
            if store.compare_and_set_state(expected, value).await? == SaveOutcome::Saved {
                return Ok(());
            }
        }
    }
}
