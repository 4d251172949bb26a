//! All keys, in each node's memory, kept in step with the store. No request reads the store to
//! check a key.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use actix_web::http::StatusCode;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jiff::Timestamp;
use parking_lot::RwLock;
use secrecy::ExposeSecret;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, sleep_until, timeout},
};
use uuid::Uuid;

use super::{
    Key,
    stored::{Journal, StoredKey, hash},
};
use crate::{
    config::{ApiKey, Grant},
    event::time,
    http::Problem,
    runtime::outage::TaskError,
    storage::{Result, Store},
};

/// Of every key that is made over HTTP. It lets a scanner find one that has leaked.
const PREFIX: &str = "tlk_";
const MAX_STORED: usize = 50_000;
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Unknown keys make a node look for new ones, but no more often than this.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(100);
/// A node that has not heard from the store for this long may have missed a revocation.
const MAX_STALENESS: Duration = Duration::from_secs(2);
/// Finds a change whose node died before it could put it in the journal.
const FULL_CHECK_INTERVAL: Duration = Duration::from_secs(15);
/// More new keys than this are read together with all others, in one query.
const MAX_SINGLE_READS: usize = 500;

pub struct Keyring {
    store: Arc<dyn Store>,
    in_file: usize,
    known: RwLock<Known>,
    /// Its lock makes refreshes take turns.
    progress: Mutex<Progress>,
    /// Spares the journal a race between this node's own changes.
    changing: Mutex<()>,
}

#[derive(Default)]
struct Known {
    by_hash: HashMap<String, Arc<Key>>,
    hash_by_id: BTreeMap<String, String>,
    refreshed_at: Option<Instant>,
}

#[derive(Default)]
struct Progress {
    journal_version: u64,
    started_at: Option<Instant>,
    fully_checked_at: Option<Instant>,
}

impl Known {
    fn add(&mut self, hash: String, key: Key) {
        self.hash_by_id.insert(key.id.clone(), hash.clone());
        self.by_hash.entry(hash).or_insert_with(|| Arc::new(key));
    }

    fn add_stored(&mut self, stored: StoredKey) {
        self.add(stored.hash.clone(), Key::from_store(stored));
    }

    fn remove(&mut self, id: &str) {
        if let Some(key) = self.hash_by_id.remove(id).and_then(|hash| self.by_hash.remove(&hash)) {
            key.revoked.cancel();
        }
    }

    fn stored_ids(&self, is_wanted: impl Fn(&Key) -> bool) -> Vec<String> {
        let keys = self.by_hash.values().filter(|key| key.is_stored() && is_wanted(key));
        keys.map(|key| key.id.clone()).collect()
    }

    fn is_stale(&self) -> bool {
        self.refreshed_at.is_none_or(|at| at.elapsed() > MAX_STALENESS)
    }
}

impl Keyring {
    pub fn new(store: Arc<dyn Store>, in_file: &[ApiKey]) -> Self {
        let mut known = Known::default();
        for key in in_file {
            known.add(hash(key.secret.expose_secret()), Key::from_file(key.grant.clone()));
        }
        let (progress, changing) = Default::default();
        Self { store, in_file: in_file.len(), known: RwLock::new(known), progress, changing }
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
            _ if secret.starts_with(PREFIX) && known.is_stale() => Err(Problem::unavailable(
                "the store is unavailable, so this key cannot be checked; repeat the request",
            )),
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
        if !secret.starts_with(PREFIX) || self.find(secret).is_ok() {
            return;
        }
        let asked_at = Instant::now();
        let refresh = async {
            let mut progress = self.progress.lock().await;
            if let Some(started_at) = progress.started_at.filter(|at| *at < asked_at) {
                sleep_until(started_at + MIN_REFRESH_INTERVAL).await;
                // The task that polls reports a failure.
                let _ = self.read_changes(&mut progress).await;
            }
        };
        let _ = timeout(MAX_STALENESS, refresh).await;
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
        let secret = format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(random));
        let stored = StoredKey {
            id: Uuid::now_v7(),
            hash: hash(&secret),
            grant,
            created_at: time::now(),
            expires_at,
        };

        let _turn = self.changing.lock().await;
        if self.known.read().by_hash.len() >= self.in_file + MAX_STORED {
            return Err(conflict(format!(
                "there are {MAX_STORED} keys: delete some, or let them expire"
            )));
        }
        stored.save(&*self.store).await?;
        self.announce(stored.id).await?;
        Ok((Key::from_store(stored), secret))
    }

    /// Returns false if there is no such key.
    pub(super) async fn revoke(&self, id: &str) -> Result<bool, Problem> {
        self.refresh().await?;
        if !self.known.read().hash_by_id.contains_key(id) {
            return Ok(false);
        }
        let is_stored = self.known.read().stored_ids(|key| key.id == id).len() == 1;
        let id = id.parse().ok().filter(|_| is_stored).ok_or_else(|| {
            Problem::new(StatusCode::CONFLICT, "this key is in the configuration: remove it there")
        })?;
        let _turn = self.changing.lock().await;
        StoredKey::delete(&*self.store, id).await?;
        self.announce(id).await?;
        Ok(true)
    }

    async fn announce(&self, id: Uuid) -> Result<()> {
        Journal::record(&*self.store, id).await?;
        self.refresh().await
    }

    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        loop {
            sleep(POLL_INTERVAL).await;
            self.refresh().await?;
            self.check_not_exposed().map_err(TaskError::Fatal)?;
        }
    }

    pub async fn remove_expired(self: Arc<Self>) -> Result<(), TaskError> {
        let second = Duration::from_secs(1);
        loop {
            sleep(second).await;
            let now = Timestamp::now();
            let expired = self.known.read().stored_ids(|key| key.has_expired(now - second));
            if !expired.is_empty() {
                StoredKey::delete_expired(&*self.store, now).await?;
                let mut known = self.known.write();
                expired.iter().for_each(|id| known.remove(id));
            }
        }
    }

    pub async fn refresh(&self) -> Result<()> {
        self.read_changes(&mut *self.progress.lock().await).await
    }

    async fn read_changes(&self, progress: &mut Progress) -> Result<()> {
        let started_at = *progress.started_at.insert(Instant::now());
        let journal = Journal::load(&*self.store).await?;
        let version = journal.version;
        let is_check_due =
            progress.fully_checked_at.is_none_or(|at| at.elapsed() > FULL_CHECK_INTERVAL);
        match journal.changed_since(progress.journal_version).filter(|_| !is_check_due) {
            Some(ids) => self.read_each(ids).await?,
            None => {
                self.check_all().await?;
                progress.fully_checked_at = Some(started_at);
            }
        }
        progress.journal_version = version;
        // A key that was revoked while the store was being read may have been missed.
        self.known.write().refreshed_at = Some(started_at);
        Ok(())
    }

    async fn read_each(&self, ids: Vec<String>) -> Result<()> {
        for id in ids {
            match StoredKey::load(&*self.store, &id).await? {
                Some(stored) => self.known.write().add_stored(stored),
                None => self.known.write().remove(&id),
            }
        }
        Ok(())
    }

    async fn check_all(&self) -> Result<()> {
        let mut ids: HashSet<String> = StoredKey::ids(&*self.store).await?.into_iter().collect();
        let gone = self.known.read().stored_ids(|key| !ids.contains(&key.id));
        gone.iter().for_each(|id| self.known.write().remove(id));
        ids.retain(|id| !self.known.read().hash_by_id.contains_key(id));
        if ids.len() <= MAX_SINGLE_READS {
            return self.read_each(ids.into_iter().collect()).await;
        }
        for stored in StoredKey::load_all(&*self.store).await? {
            self.known.write().add_stored(stored);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::sqlite::{SqliteStore, database::Database};

    #[tokio::test(start_paused = true)]
    async fn a_slow_refresh_is_only_as_fresh_as_its_start() {
        let folder = tempfile::tempdir().unwrap();
        let store = SqliteStore::new(Arc::new(Database::open(folder.path()).unwrap()));
        let keyring = Keyring::new(Arc::new(store), &[]);
        let status = || keyring.find("tlk_unknown").err().map(|problem| problem.status);
        // The store's thread may be so quick that a refresh ends within its first poll.
        let mut refresh = Box::pin(keyring.refresh());
        while futures_util::poll!(&mut refresh).is_ready() {
            refresh = Box::pin(keyring.refresh());
        }
        tokio::time::advance(2 * MAX_STALENESS).await;
        refresh.await.unwrap();
        assert_eq!(status(), Some(503));
        keyring.refresh().await.unwrap();
        assert_eq!(status(), Some(401));
    }
}
