//! All keys, in each node's memory, kept in step with the store. No request reads the store to
//! check a key.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use actix_web::http::StatusCode;
use async_trait::async_trait;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jiff::Timestamp;
use parking_lot::RwLock;
use secrecy::ExposeSecret;
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};
use uuid::Uuid;

use super::{
    Key,
    stored::{self, StoredKey, hash},
};
use crate::{
    config::{ApiKey, Grant},
    event::time,
    http::Problem,
    runtime::outage::TaskError,
    storage::{
        Result, StateValue, Store,
        registry::{Definitions, Registry},
    },
};

/// Every key that is made over HTTP begins with this, so that a scanner can find a leaked key.
const SECRET_PREFIX: &str = "tlk_";
const MAX_STORED: usize = 50_000;
/// A node that has not heard from the store for this long may have missed a revocation.
const MAX_STALENESS: Duration = Duration::from_secs(2);

pub struct Keyring {
    store: Arc<dyn Store>,
    in_file: usize,
    known: RwLock<Known>,
    registry: Registry,
    /// Keeps the keys that this node makes at the same time within the limit.
    creating: Mutex<()>,
}

#[derive(Default)]
struct Known {
    by_hash: HashMap<String, Arc<Key>>,
    hash_by_id: BTreeMap<String, String>,
    /// The ids of the keys that expire, soonest first.
    by_expiry: BTreeSet<(Timestamp, String)>,
}

impl Known {
    fn add(&mut self, hash: String, key: Key) {
        self.hash_by_id.insert(key.id.clone(), hash.clone());
        self.by_expiry.extend(key.expires_at.map(|expiry| (expiry, key.id.clone())));
        self.by_hash.entry(hash).or_insert_with(|| Arc::new(key));
    }

    fn get(&self, id: &str) -> Option<&Arc<Key>> {
        self.by_hash.get(self.hash_by_id.get(id)?)
    }

    fn remove(&mut self, id: &str) {
        if let Some(key) = self.hash_by_id.remove(id).and_then(|hash| self.by_hash.remove(&hash)) {
            if let Some(expiry) = key.expires_at {
                self.by_expiry.remove(&(expiry, key.id.clone()));
            }
            key.revoked.cancel();
        }
    }
}

#[async_trait]
impl Definitions for Keyring {
    async fn apply(&self, id: &str, stored: Option<StateValue>) -> Result<()> {
        match stored.as_ref().and_then(StoredKey::parse) {
            Some(stored) => self.known.write().add(stored.hash.clone(), Key::from_store(stored)),
            None => self.known.write().remove(id),
        }
        Ok(())
    }
}

impl Keyring {
    pub fn new(store: Arc<dyn Store>, in_file: &[ApiKey]) -> Self {
        let mut known = Known::default();
        for key in in_file {
            known.add(hash(key.secret.expose_secret()), Key::from_file(key.grant.clone()));
        }
        let (registry, creating) = (Registry::new(store.clone(), stored::PREFIX), Mutex::default());
        Self { store, in_file: in_file.len(), known: RwLock::new(known), registry, creating }
    }

    /// With no key configured, anyone may do anything.
    pub fn is_open(&self) -> bool {
        self.in_file == 0
    }

    /// Fails if this node would let anyone read a log that others guard with keys.
    pub fn check_not_exposed(&self) -> Result<(), String> {
        let now = Timestamp::now();
        if self.is_open() && self.known.read().by_hash.values().any(|key| !key.has_expired(now)) {
            return Err("the store holds keys, so it is not served without one: set API_KEY".into());
        }
        Ok(())
    }

    pub fn find(&self, secret: &str) -> Result<Arc<Key>, Problem> {
        let (hash, known) = (hash(secret), self.known.read());
        match known.by_hash.get(&hash) {
            Some(key) if !key.is_stored() => Ok(key.clone()),
            _ if secret.starts_with(SECRET_PREFIX)
                && self.registry.is_older_than(MAX_STALENESS) =>
            {
                Err(Problem::unavailable(
                    "the store is unavailable, so this key cannot be checked; repeat the request",
                ))
            }
            Some(key) if key.has_expired(Timestamp::now()) => {
                Err(Problem::unauthorized("this key has expired"))
            }
            Some(key) => Ok(key.clone()),
            None => Err(Problem::unauthorized("this key is not known")),
        }
    }

    /// Waits for a refresh if that could change the answer for this key, which another node may have
    /// made a moment ago. All who wait share one refresh.
    pub async fn catch_up_for(&self, secret: &str) {
        if !secret.starts_with(SECRET_PREFIX) || self.find(secret).is_ok() {
            return;
        }
        // The task that polls reports a failure.
        let _ = timeout(MAX_STALENESS, self.registry.catch_up(self)).await;
    }

    /// By id, without those that have expired.
    pub(super) fn list(&self, after: &str, limit: usize) -> Vec<Arc<Key>> {
        let (known, now) = (self.known.read(), Timestamp::now());
        let hashes = known.hash_by_id.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        let keys = hashes.filter_map(|(_, hash)| known.by_hash.get(hash));
        keys.filter(|key| !key.has_expired(now)).take(limit).cloned().collect()
    }

    /// Returns the key, and the secret that is not kept.
    pub(super) async fn create(
        &self,
        grant: Grant,
        expires_at: Option<Timestamp>,
    ) -> Result<(Key, String), Problem> {
        let conflict = |detail| Problem::new(StatusCode::CONFLICT, detail);
        if self.is_open() {
            let detail =
                "this node has no key, and serves anyone: set API_KEY before you make others";
            return Err(Problem::forbidden(detail));
        }
        let mut random = [0; 32];
        aws_lc_rs::rand::fill(&mut random).map_err(Problem::unavailable)?;
        let secret = format!("{SECRET_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(random));
        let stored = StoredKey {
            id: Uuid::now_v7(),
            hash: hash(&secret),
            grant,
            created_at: time::now(),
            expires_at,
        };

        let _turn = self.creating.lock().await;
        if self.known.read().by_hash.len() >= self.in_file + MAX_STORED {
            return Err(conflict(format!(
                "there are {MAX_STORED} keys: delete some, or let them expire"
            )));
        }
        self.registry.change(self, &stored.id.to_string(), stored.save(&*self.store)).await?;
        Ok((Key::from_store(stored), secret))
    }

    pub(super) async fn revoke(&self, id: &str) -> Result<(), Problem> {
        self.refresh().await?;
        let key = self.known.read().get(id).cloned();
        let key = key.ok_or_else(|| Problem::not_found("there is no key with this id"))?;
        let stored_id = id.parse().ok().filter(|_| key.is_stored()).ok_or_else(|| {
            Problem::new(StatusCode::CONFLICT, "this key is in the configuration: remove it there")
        })?;
        Ok(self.registry.change(self, id, StoredKey::delete(&*self.store, stored_id)).await?)
    }

    pub async fn refresh(&self) -> Result<()> {
        self.registry.refresh(self).await
    }

    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        loop {
            self.registry.refresh_when_due(&*self).await?;
            self.check_not_exposed().map_err(TaskError::Fatal)?;
        }
    }

    pub async fn remove_expired(self: Arc<Self>) -> Result<(), TaskError> {
        let second = Duration::from_secs(1);
        loop {
            sleep(second).await;
            let now = Timestamp::now();
            let due = ..(now - second, String::new());
            let expired: Vec<_> =
                self.known.read().by_expiry.range(due).map(|(_, id)| id.clone()).collect();
            if !expired.is_empty() {
                StoredKey::delete_expired(&*self.store, now).await?;
                self.registry.forget(&*self, &expired).await?;
            }
        }
    }
}
