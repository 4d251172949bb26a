//! A follower is a stored cursor under a named lease. It serves work that must see every entry and
//! run on one node at a time.
//!
//! The lease only keeps nodes from duplicating work. Ordering does not depend on it: any holder
//! starts from a seq whose work is done and skips none, so even two holders at once produce only
//! duplicates.

mod checkpoint;
mod lease;

use std::{convert::Infallible, sync::Arc, time::Duration};

use async_trait::async_trait;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::{Mutex, Notify},
    time::{Interval, MissedTickBehavior, interval, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    event::{Seq, json},
    runtime::outage::TaskError,
    storage::{Result, SaveOutcome, StateStore},
};
pub use checkpoint::Checkpoint;
pub use lease::{Lease, LeaseUser};

/// The pause between two saves. After a crash, the work of about this time is done again.
const SAVE_INTERVAL: Duration = Duration::from_millis(50);
/// A change made by `update_quietly` waits at most this long for a save.
const QUIET_SAVE_INTERVAL: Duration = Duration::from_secs(30);

/// The work that a follower runs. The progress `P` is a cursor, or a type that contains a cursor.
#[async_trait]
pub trait FollowerJob<P = Seq>: Send + Sync {
    /// Fails if this node could not do the job now, so that the lease is left to a node that can.
    async fn check_ready(&self) -> Result<(), TaskError>;

    /// Continues from the follower's progress, and updates that progress, until `stop`. The future
    /// is dropped when the lease is lost or another writer changes the progress, and `follow` may
    /// then be called again.
    async fn follow(
        &self,
        follower: &Follower<P>,
        stop: &CancellationToken,
    ) -> Result<(), TaskError>;
}

/// Bounds the rate of saves of all the followers that share it.
#[derive(Clone)]
pub struct SaveLimit(Arc<Mutex<Interval>>);

impl SaveLimit {
    pub fn per_second(saves: u32) -> Self {
        let mut ticks = interval(Duration::from_secs(1) / saves);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self(Arc::new(Mutex::new(ticks)))
    }
}

pub struct Follower<P = Seq> {
    lease: Arc<Lease>,
    save_limit: Option<SaveLimit>,
    /// The progress in memory. It survives an outage of the store, and is saved afterwards.
    current: parking_lot::Mutex<Current<P>>,
    checkpoint: Mutex<Checkpoint>,
    is_updated: Notify,
    wants_save: Notify,
    wants_refresh: Notify,
    /// Someone else's progress has replaced this node's, so the job has to start again.
    is_replaced: Notify,
}

#[derive(Default)]
struct Current<P> {
    progress: P,
    updates: u64,
    saved_updates: u64,
    is_leading: bool,
}

impl<P> Current<P> {
    fn is_saved(&self) -> bool {
        self.updates == self.saved_updates
    }
}

impl Follower {
    pub fn cursor(&self) -> Seq {
        self.read(|cursor| *cursor)
    }

    /// Says that the work up to `seq` is done for good.
    pub fn advance(&self, seq: Seq) {
        self.update(|cursor| *cursor = seq);
    }
}

impl<P: Serialize + DeserializeOwned + Default + Send> Follower<P> {
    /// The progress is kept in the store's state, under `key`.
    pub fn new(store: Arc<dyn StateStore>, lease: Arc<Lease>, key: &str) -> Self {
        Self {
            lease,
            save_limit: None,
            current: Default::default(),
            checkpoint: Mutex::new(Checkpoint::new(store, key)),
            wants_save: Notify::new(),
            wants_refresh: Notify::new(),
            is_updated: Notify::new(),
            is_replaced: Notify::new(),
        }
    }

    pub fn with_save_limit(self, limit: SaveLimit) -> Self {
        Self { save_limit: Some(limit), ..self }
    }

    pub fn read<T>(&self, read: impl FnOnce(&P) -> T) -> T {
        read(&self.current.lock().progress)
    }

    /// Whether the job runs on this node, so that the progress here is newer than the stored one.
    pub fn is_leading(&self) -> bool {
        self.current.lock().is_leading
    }

    /// Changes the progress, and asks for a prompt save.
    pub fn update<T>(&self, change: impl FnOnce(&mut P) -> T) -> T {
        let result = self.update_quietly(change);
        self.wants_save.notify_one();
        result
    }

    /// Changes the progress, and lets the save wait for up to `QUIET_SAVE_INTERVAL`. Use this for a
    /// change whose loss would repeat no visible work.
    pub fn update_quietly<T>(&self, change: impl FnOnce(&mut P) -> T) -> T {
        let mut current = self.current.lock();
        current.updates += 1;
        self.is_updated.notify_one();
        change(&mut current.progress)
    }

    /// Changes the progress without causing a save. The change is stored only if a later update is.
    pub fn touch_cache<T>(&self, change: impl FnOnce(&mut P) -> T) -> T {
        change(&mut self.current.lock().progress)
    }

    /// Makes the follower look for another writer's change now, and not only at its next save.
    pub fn refresh_soon(&self) {
        self.wants_refresh.notify_one();
    }

    /// Saves any unsaved change, for a job that must not act on a change before it is durable.
    /// After a conflict the job should return, and is then run again on the other writer's
    /// progress.
    pub async fn save_now(&self) -> Result<SaveOutcome> {
        let mut checkpoint = self.checkpoint.lock().await;
        let (json, updates) = match &*self.current.lock() {
            current if current.is_saved() => return Ok(SaveOutcome::Saved),
            current => (json::to_string(&current.progress), current.updates),
        };
        if let Some(theirs) = checkpoint.save(json).await? {
            self.adopt(theirs);
            return Ok(SaveOutcome::Conflict);
        }
        self.current.lock().saved_updates = updates;
        Ok(SaveOutcome::Saved)
    }

    /// Runs `job` whenever this node holds the lease. At `stop`, the follower saves the progress
    /// and gives up the lease, so that another node continues at once and repeats nothing.
    pub async fn run(
        &self,
        job: &dyn FollowerJob<P>,
        stop: &CancellationToken,
    ) -> Result<(), TaskError> {
        let lease = self.lease.user();
        let ended = self.lead_when_possible(&lease, job, stop).await;
        lease.release().await?;
        ended
    }

    async fn lead_when_possible(
        &self,
        lease: &LeaseUser<'_>,
        job: &dyn FollowerJob<P>,
        stop: &CancellationToken,
    ) -> Result<(), TaskError> {
        while let Some(taken) = stop.run_until_cancelled(lease.take(|| job.check_ready())).await {
            taken?;
            self.refresh().await?;
            let is_replaced = self.is_replaced.notified();
            self.current.lock().is_leading = true;
            // In this order, the job is never polled again once its progress has been replaced.
            let ended = tokio::select! {
                biased;
                () = is_replaced => Ok(()),
                lost = lease.renew_until_lost() => lost.map_err(Into::into),
                ended = job.follow(self, stop) => ended,
                Err(error) = self.keep_saving() => Err(error.into()),
                Err(error) = self.keep_refreshing() => Err(error.into()),
            };
            self.current.lock().is_leading = false;
            let _ = self.save_now().await?;
            ended?;
        }
        Ok(())
    }

    /// A follower whose progress is saved sleeps here, with no timer running.
    async fn keep_saving(&self) -> Result<Infallible> {
        loop {
            while self.current.lock().is_saved() {
                self.is_updated.notified().await;
            }
            let _ = timeout(QUIET_SAVE_INTERVAL, self.wants_save.notified()).await;
            if let Some(SaveLimit(ticks)) = &self.save_limit {
                ticks.lock().await.tick().await;
            }
            let _ = self.save_now().await?;
            sleep(SAVE_INTERVAL).await;
        }
    }

    async fn keep_refreshing(&self) -> Result<Infallible> {
        loop {
            self.wants_refresh.notified().await;
            self.refresh().await?;
        }
    }

    /// Takes over the stored progress if someone else has changed it.
    async fn refresh(&self) -> Result<()> {
        let mut checkpoint = self.checkpoint.lock().await;
        checkpoint.refresh().await?.into_iter().for_each(|theirs| self.adopt(theirs));
        Ok(())
    }

    fn adopt(&self, theirs: P) {
        let mut current = self.current.lock();
        (current.progress, current.saved_updates) = (theirs, current.updates);
        self.is_replaced.notify_waiters();
    }
}
