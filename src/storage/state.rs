//! Small values that are stored alongside the log. Each only moves forward, so nodes need no lock.

use std::{collections::BTreeMap, marker::PhantomData};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use uuid::Uuid;

use super::{
    Result, StateStore, StateValue, StoreError,
    log::{Ancestor, Lineage, damage::DamagedRanges},
};
use crate::event::{Entry, Seq, json};

/// The random id by which a cursor from another log is recognised.
pub const LOG_ID: Slot<Uuid> = Slot::new("log");
/// The logs of which this log is a branch.
const ANCESTORS: Slot<Vec<Ancestor>> = Slot::new("ancestors");
/// Distinguishes this store from a copy of its log. It is not included in backups.
pub const STORE_ID: Slot<Uuid> = Slot::new("store");
/// No event up to this seq can be redelivered: see `roll_call.rs`.
pub const SETTLED: Slot<Seq> = Slot::new("settled");
/// The number of the latest roll call.
pub const ROLL_CALL: Slot<u64> = Slot::new("roll-call");
/// The latest order to drop erased entries from memory: its number, and the seq that it reaches to.
pub const FORGET: Slot<(u64, Seq)> = Slot::new("forget");
/// The relay's cursor: the broker has confirmed every fact up to this seq.
pub const RELAYED: Slot<Seq> = Slot::new("relayed");
pub const RELAY_LEASE: &str = "relay";
pub const WORKER_LEASE: &str = "worker";
pub const TOTALS: Slot<Totals> = Slot::new("totals");
pub const TRIMMED: Slot<Trimmed> = Slot::new("trimmed");
/// True from the start of an import until its last line is stored.
pub const IMPORTING: Slot<bool> = Slot::new("importing");
/// True if that import is a restore from a bucket, which a later start may begin again.
pub const RESTORING: Slot<bool> = Slot::new("restoring");
/// In the store of `main`: the other streams that the last node to start had, wherever they lie.
pub const STREAMS: Slot<Vec<String>> = Slot::new("streams");
/// Each subscriber's bindings as last declared, since a broker cannot be asked for them.
pub const BINDINGS: Slot<BTreeMap<String, Vec<String>>> = Slot::new("bindings");

pub struct Slot<T> {
    pub key: &'static str,
    value: PhantomData<fn() -> T>,
}

impl<T: Serialize + DeserializeOwned + Default> Slot<T> {
    pub const fn new(key: &'static str) -> Self {
        Self { key, value: PhantomData }
    }

    /// The default, if nothing has been saved.
    pub async fn load(&self, store: &dyn StateStore) -> Result<T> {
        match store.state_value(self.key).await? {
            Some(stored) => Ok(serde_json::from_str(&stored.value)?),
            None => Ok(T::default()),
        }
    }

    pub async fn save(&self, store: &dyn StateStore, version: u64, value: &T) -> Result<()> {
        let value = json::to_string(value);
        store.advance_state(StateValue { key: self.key.into(), version, value }).await
    }
}

/// A version above `previous`. It comes from the clock, so that a value which is deleted and made
/// again does not repeat a version that another node has seen.
pub fn version_after(previous: Option<u64>) -> u64 {
    latest().max(previous.map_or(0, |version| version + 1))
}

/// A version from the clock, for values where the last write wins.
pub fn latest() -> u64 {
    jiff::Timestamp::now().as_microsecond().unsigned_abs()
}

impl Slot<Uuid> {
    /// Returns the id. The first node to ask generates it.
    pub async fn load_or_create(&self, store: &dyn StateStore) -> Result<Uuid> {
        if self.load(store).await?.is_nil() {
            self.save(store, 0, &Uuid::new_v4()).await?;
        }
        let id = Some(self.load(store).await?).filter(|id| !id.is_nil());
        id.ok_or_else(|| StoreError::Unavailable("a new id is not committed yet".into()))
    }
}

impl Lineage {
    /// The id is nil if the store has no log yet.
    pub async fn load(store: &dyn StateStore) -> Result<Self> {
        Ok(Self { id: LOG_ID.load(store).await?, ancestors: ANCESTORS.load(store).await? })
    }

    /// The id is saved last, so a crash in between leaves the log as it was.
    pub async fn save(&self, store: &dyn StateStore) -> Result<()> {
        let earlier = store.state_value(LOG_ID.key).await?.map(|stored| stored.version);
        let version = version_after(earlier);
        ANCESTORS.save(store, version, &self.ancestors).await?;
        LOG_ID.save(store, version, &self.id).await
    }
}

/// A seq that the log is known to have reached.
pub async fn reached(store: &dyn StateStore) -> Result<Seq> {
    Ok(RELAYED.load(store).await?.max(TOTALS.load(store).await?.seq))
}

/// The retention mark: readers get a gap up to and including this seq.
pub async fn trimmed_through(store: &dyn StateStore) -> Result<Seq> {
    Ok(TRIMMED.load(store).await?.through)
}

/// Running totals over every entry up to `seq`, trimmed or not.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub seq: Seq,
    pub bytes: u64,
    pub types: BTreeMap<String, u64>,
    pub classifications: BTreeMap<String, u64>,
    /// The entries that could not be read, and so are neither counted here nor indexed.
    #[serde(default, skip_serializing_if = "DamagedRanges::is_empty")]
    pub damaged: DamagedRanges,
}

impl Totals {
    /// Senders choose the type names under a declared prefix, so names beyond this limit share one
    /// count.
    const MAX_TYPES: usize = 500;

    const OTHER: &str = "(other)";

    /// Every type up to `seq`, unless there have been too many to keep.
    pub fn all_types(&self) -> Option<Vec<&str>> {
        let names = self.types.keys().map(String::as_str);
        (!self.types.contains_key(Self::OTHER)).then(|| names.collect())
    }

    pub fn count(&mut self, entry: &Entry) {
        fn increment(counts: &mut BTreeMap<String, u64>, name: &str) {
            match counts.get_mut(name) {
                Some(count) => *count += 1,
                None => {
                    let name = if counts.len() < Totals::MAX_TYPES { name } else { Totals::OTHER };
                    *counts.entry(name.to_owned()).or_default() += 1;
                }
            }
        }
        self.seq = entry.seq();
        self.bytes += entry.counted_size() as u64;
        increment(&mut self.types, &entry.raw.type_name);
        increment(&mut self.classifications, entry.processed.classification.as_str());
    }
}

/// Retention's progress.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Trimmed {
    /// The retention mark: readers get a gap up to this seq.
    pub through: Seq,
    /// The size of the entries up to `through`.
    pub bytes: u64,
    /// The entries up to this seq are deleted. Later ones, up to `through`, may not be yet.
    pub removed: Seq,
}

impl Trimmed {
    pub async fn save(&self, store: &dyn StateStore) -> Result<()> {
        TRIMMED.save(store, self.through * 2 + u64::from(self.removed == self.through), self).await
    }
}

/// The last error of the relay or of a subscriber, stored so that every node can show it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct LastError {
    pub message: String,
    #[schema(value_type = String, format = DateTime)]
    pub at: jiff::Timestamp,
    /// False once a later delivery has gone through.
    pub ongoing: bool,
}

impl LastError {
    /// Part of the stored format.
    const PREFIX: &str = "trouble:";
    /// The relay's name. A subscriber uses the name of its queue.
    pub const RELAY: &str = "relay";

    pub async fn load_all(store: &dyn StateStore) -> Result<BTreeMap<String, Self>> {
        let stored = store.state(Self::PREFIX).await?.into_iter();
        stored
            .map(|s| Ok((s.key[Self::PREFIX.len()..].to_owned(), serde_json::from_str(&s.value)?)))
            .collect()
    }

    pub async fn save(&self, store: &dyn StateStore, name: &str) -> Result<()> {
        let (key, value) = ([Self::PREFIX, name].concat(), json::to_string(self));
        store.advance_state(StateValue { key, version: latest(), value }).await
    }
}
