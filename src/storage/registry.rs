//! Named definitions that every node follows: subscribers, alerts and keys.
//!
//! Each definition is one value in the store's state. A node that changes a definition applies the
//! change at once. On a shared store, it also adds the name to a short journal, which the other nodes
//! poll with one small read. An embedded node has no journal, and never polls.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use tokio::{
    sync::{Mutex, Notify},
    time::{Instant, sleep, sleep_until},
};

use super::{Result, SaveOutcome, StateStore, StateValue, Store, StoreError};
use crate::event::json;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Requests that name something unknown make a node read the journal no more often than this.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(100);
/// A full check finds a change whose node died before it could add the name to the journal.
pub const FULL_CHECK_INTERVAL: Duration = Duration::from_secs(15);
const JOURNAL_LENGTH: usize = 64;
/// If more definitions than this have changed, all of them are read in one query.
const MAX_SINGLE_READS: usize = 500;

/// What a node does with the definitions of one kind.
#[async_trait]
pub trait Definitions: Send + Sync {
    /// Brings the node in step with one definition, which is `None` if it has been deleted. The
    /// registry makes one call at a time. If a call fails or is dropped, it is made again later.
    async fn apply(&self, name: &str, stored: Option<StateValue>) -> Result<()>;

    /// Takes note that the store cannot read the definition `name`. An error fails the refresh.
    fn note_damage(&self, _name: &str, error: StoreError) -> Result<()> {
        Err(error)
    }
}

pub struct Registry {
    store: Arc<dyn Store>,
    is_shared: bool,
    prefix: &'static str,
    journal_key: String,
    /// Its lock makes refreshes take turns.
    applied: Mutex<Applied>,
    /// When the last refresh that succeeded began.
    refreshed_at: parking_lot::Mutex<Option<Instant>>,
    /// A change or a refresh was interrupted, so only a full check can tell what the store has.
    needs_full_check: AtomicBool,
    was_interrupted: Notify,
    /// Keeps this node's own changes from racing each other for the journal.
    journal_turn: Mutex<()>,
}

#[derive(Default)]
struct Applied {
    /// The version of each definition that this node has applied.
    versions: HashMap<String, u64>,
    journal_version: u64,
    last_refresh: Option<Instant>,
    last_full_check: Option<Instant>,
}

/// Asks for a full check when it is dropped, unless the work that it guards has finished.
struct Unfinished<'a>(Option<&'a Registry>);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if let Some(registry) = self.0 {
            registry.needs_full_check.store(true, Relaxed);
            registry.was_interrupted.notify_one();
        }
    }
}

impl Registry {
    /// The key of a definition is `prefix` and its name. The prefix ends in a colon.
    pub fn new(store: Arc<dyn Store>, prefix: &'static str) -> Self {
        Self {
            is_shared: store.is_shared(),
            store,
            prefix,
            journal_key: journal_key(prefix),
            applied: Mutex::default(),
            refreshed_at: parking_lot::Mutex::default(),
            needs_full_check: AtomicBool::new(true),
            was_interrupted: Notify::new(),
            journal_turn: Mutex::default(),
        }
    }

    /// Runs `write`, which may change or delete the definition `name`. Then it tells the other nodes,
    /// and applies on this node whatever the store now has.
    pub async fn change<T>(
        &self,
        definitions: &dyn Definitions,
        name: &str,
        write: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut unfinished = Unfinished(Some(self));
        let result = write.await?;
        self.announce(name).await?;
        self.refresh_one(definitions, name).await?;
        unfinished.0 = None;
        Ok(result)
    }

    /// Tells the other nodes that the definition `name` has changed.
    pub async fn announce(&self, name: &str) -> Result<()> {
        let _turn = self.journal_turn.lock().await;
        while self.is_shared && self.add_to_journal(name).await? == SaveOutcome::Conflict {}
        Ok(())
    }

    /// Applies what the store has now for one name.
    pub async fn refresh_one(&self, definitions: &dyn Definitions, name: &str) -> Result<()> {
        let mut applied = self.applied.lock().await;
        let stored = self.store.state_value(&[self.prefix, name].concat()).await?;
        applied.apply(definitions, name, stored).await
    }

    /// Applies every change that has been announced. A damaged definition fails the refresh, but only
    /// after all the others have been applied.
    pub async fn refresh(&self, definitions: &dyn Definitions) -> Result<()> {
        self.refresh_locked(definitions, &mut *self.applied.lock().await).await
    }

    /// Like [`Self::refresh`], for requests, of which any number may call it. They share one refresh.
    pub async fn catch_up(&self, definitions: &dyn Definitions) -> Result<()> {
        let asked_at = Instant::now();
        let mut applied = self.applied.lock().await;
        match applied.last_refresh.filter(|began| self.is_shared && *began < asked_at) {
            Some(began) => sleep_until(began + MIN_REFRESH_INTERVAL).await,
            None => return Ok(()),
        }
        self.refresh_locked(definitions, &mut applied).await
    }

    /// Waits until the store may have a change that this node has not applied, and then refreshes.
    pub async fn refresh_when_due(&self, definitions: &dyn Definitions) -> Result<()> {
        if self.is_shared {
            sleep(POLL_INTERVAL).await;
        } else if !self.needs_full_check.load(Relaxed) {
            self.was_interrupted.notified().await;
        }
        self.refresh(definitions).await
    }

    /// Whether this node may have missed a change that another node made more than `age` ago.
    pub fn is_older_than(&self, age: Duration) -> bool {
        self.is_shared && self.refreshed_at.lock().is_none_or(|began| began.elapsed() > age)
    }

    /// Takes note of deletions that every node makes by itself, and that need no announcement.
    pub async fn forget(&self, definitions: &dyn Definitions, names: &[String]) -> Result<()> {
        let mut applied = self.applied.lock().await;
        for name in names {
            applied.apply(definitions, name, None).await?;
        }
        Ok(())
    }

    async fn refresh_locked(
        &self,
        definitions: &dyn Definitions,
        applied: &mut Applied,
    ) -> Result<()> {
        let began = *applied.last_refresh.insert(Instant::now());
        let mut unfinished = Unfinished(Some(self));
        let is_check_due = self.needs_full_check.swap(false, Relaxed)
            || (self.is_shared
                && applied.last_full_check.is_none_or(|at| at.elapsed() > FULL_CHECK_INTERVAL));
        let (version, mut names) =
            if self.is_shared { self.load_journal().await? } else { Default::default() };
        let news = version.checked_sub(applied.journal_version).map(|count| count as usize);
        let changed = match news.filter(|count| *count <= names.len() && !is_check_due) {
            Some(count) => names.drain(..count).collect(),
            None => {
                applied.last_full_check = Some(began);
                self.changed_names(applied).await?
            }
        };
        self.apply_all(definitions, applied, changed).await?;
        (applied.journal_version, unfinished.0) = (version, None);
        // A change that was made while the store was being read may have been missed.
        *self.refreshed_at.lock() = Some(began);
        Ok(())
    }

    /// Compares the version of every stored definition with the version that has been applied.
    async fn changed_names(&self, applied: &Applied) -> Result<BTreeSet<String>> {
        if !self.is_shared {
            // The write of an interrupted change may still be waiting for its commit.
            self.store.settle().await?;
        }
        let stored = self.store.state_versions(self.prefix).await?;
        let stored: HashMap<&str, u64> =
            stored.iter().map(|(key, version)| (&key[self.prefix.len()..], *version)).collect();
        let names = stored.keys().copied().chain(applied.versions.keys().map(String::as_str));
        let changed = names.filter(|name| stored.get(name) != applied.versions.get(*name));
        Ok(changed.map(String::from).collect())
    }

    async fn apply_all(
        &self,
        definitions: &dyn Definitions,
        applied: &mut Applied,
        names: BTreeSet<String>,
    ) -> Result<()> {
        let mut loaded = HashMap::new();
        if names.len() > MAX_SINGLE_READS {
            let all = match self.store.state(self.prefix).await {
                Err(StoreError::Damaged(_)) => Vec::new(),
                all => all?,
            };
            loaded.extend(all.into_iter().map(|stored| (stored.key.clone(), stored)));
        }
        let mut outcome = Ok(());
        for name in names {
            let key = [self.prefix, &name].concat();
            let stored = match loaded.remove(&key) {
                Some(stored) => Ok(Some(stored)),
                None => self.store.state_value(&key).await,
            };
            let applying = match stored {
                Err(error @ StoreError::Damaged(_)) => {
                    // No stored value has this version, so any later change or deletion is applied.
                    applied.versions.insert(name.clone(), u64::MAX);
                    definitions.note_damage(&name, error)
                }
                stored => applied.apply(definitions, &name, stored?).await,
            };
            match applying {
                Err(error @ StoreError::Damaged(_)) => outcome = Err(error),
                other => other?,
            }
        }
        outcome
    }

    /// Returns the number of changes so far, and the names of the latest, newest first. A damaged
    /// journal has no names, which leads to a full check.
    async fn load_journal(&self) -> Result<(u64, VecDeque<String>)> {
        let stored = self.store.state_value(&self.journal_key).await?;
        let parse = |stored: StateValue| {
            (stored.version, serde_json::from_str(&stored.value).unwrap_or_default())
        };
        Ok(stored.map(parse).unwrap_or_default())
    }

    async fn add_to_journal(&self, name: &str) -> Result<SaveOutcome> {
        let (version, mut names) = self.load_journal().await?;
        names.push_front(name.into());
        names.truncate(JOURNAL_LENGTH);
        let (key, value) = (self.journal_key.clone(), json::to_string(&names));
        let next = StateValue { key, version: version + 1, value };
        self.store.compare_and_set_state((version > 0).then_some(version), next).await
    }
}

fn journal_key(prefix: &str) -> String {
    prefix.replace(':', "-journal")
}

/// Returns how many changes of the definitions under `prefix` have been announced on a shared store.
pub async fn announced_changes(store: &dyn StateStore, prefix: &str) -> Result<u64> {
    Ok(store.state_value(&journal_key(prefix)).await?.map_or(0, |journal| journal.version))
}

impl Applied {
    async fn apply(
        &mut self,
        definitions: &dyn Definitions,
        name: &str,
        stored: Option<StateValue>,
    ) -> Result<()> {
        let version = stored.as_ref().map(|stored| stored.version);
        if version != self.versions.get(name).copied() {
            definitions.apply(name, stored).await?;
            match version {
                Some(version) => self.versions.insert(name.into(), version),
                None => self.versions.remove(name),
            };
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use futures_util::FutureExt;

    use super::*;
    use crate::storage::sqlite::{SqliteStore, database::Database};

    #[derive(Default)]
    struct Values(parking_lot::Mutex<BTreeMap<String, String>>);

    #[async_trait]
    impl Definitions for Values {
        async fn apply(&self, name: &str, stored: Option<StateValue>) -> Result<()> {
            match stored {
                Some(stored) => self.0.lock().insert(name.into(), stored.value),
                None => self.0.lock().remove(name),
            };
            Ok(())
        }
    }

    fn store() -> (Arc<dyn Store>, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        (
            Arc::new(SqliteStore::new(
                Arc::new(Database::open(folder.path()).unwrap()),
                &Default::default(),
            )),
            folder,
        )
    }

    fn shared(store: &Arc<dyn Store>) -> Registry {
        Registry { is_shared: true, ..Registry::new(store.clone(), "test:") }
    }

    fn value(name: &str, version: u64) -> StateValue {
        StateValue { key: format!("test:{name}"), version, value: version.to_string() }
    }

    #[tokio::test]
    async fn another_node_follows_changes_whether_or_not_the_journal_reaches_back() {
        let (store, _folder) = store();
        let (writer, reader) = (shared(&store), shared(&store));
        let (written, read) = (Values::default(), Values::default());
        reader.refresh(&read).await.unwrap();
        for (version, count) in [(1, 3), (2, JOURNAL_LENGTH + 1), (3, JOURNAL_LENGTH - 1)] {
            for name in (0..count).map(|n| n.to_string()) {
                let write = store.advance_state(value(&name, version));
                writer.change(&written, &name, write).await.unwrap();
            }
            writer.change(&written, "0", store.delete_state("test:0")).await.unwrap();
            reader.refresh(&read).await.unwrap();
            assert_eq!(*read.0.lock(), *written.0.lock());
            assert_eq!(read.0.lock()["1"], version.to_string());
        }
    }

    #[tokio::test]
    async fn an_embedded_node_does_not_poll_and_still_applies_an_interrupted_change() {
        let ((store, _folder), values) = (store(), Values::default());
        let registry = Registry::new(store.clone(), "test:");
        registry.refresh_when_due(&values).await.unwrap();
        assert!(registry.refresh_when_due(&values).now_or_never().is_none());

        store.advance_state(value("a", 1)).await.unwrap();
        let interrupted = registry.change(&values, "a", std::future::pending::<Result<()>>());
        assert!(interrupted.now_or_never().is_none());
        registry.refresh_when_due(&values).await.unwrap();
        assert_eq!(values.0.lock()["a"], "1");
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_refresh_is_only_as_fresh_as_its_start() {
        let ((store, _folder), values, age) = (store(), Values::default(), Duration::from_secs(2));
        let registry = shared(&store);
        // The store's thread may be so quick that a refresh ends within its first poll.
        let mut refresh = Box::pin(registry.refresh(&values));
        while futures_util::poll!(&mut refresh).is_ready() {
            refresh = Box::pin(registry.refresh(&values));
        }
        tokio::time::advance(2 * age).await;
        refresh.await.unwrap();
        assert!(registry.is_older_than(age));
        registry.refresh(&values).await.unwrap();
        assert!(!registry.is_older_than(age));
    }
}
