//! A stored cursor under a named lease, for work that must see every entry, on one node at a time.
//!
//! The lease only keeps nodes from duplicating work. Ordering does not depend on it: any holder
//! starts from a seq whose work is done and skips none, so even two holders at once produce only
//! duplicates.

mod checkpoint;
mod lease;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::{Mutex, Notify},
    time::{Interval, MissedTickBehavior, interval, sleep},
};
use tokio_util::sync::CancellationToken;

use crate::{
    event::{Seq, json},
    runtime::outage::TaskError,
    storage::{Result, StateStore},
};
pub use checkpoint::Checkpoint;
pub use lease::{Lease, LeaseUser};

/// After a crash, the work of about this time is done again.
const SAVE_INTERVAL: Duration = Duration::from_millis(50);
/// For progress that costs next to nothing to make again.
const QUIET_SAVE_INTERVAL: Duration = Duration::from_secs(30);

/// Its progress `P` is a cursor, perhaps with more beside it.
#[async_trait]
pub trait FollowerJob<P = Seq>: Send + Sync {
    /// A node that could not do the job now leaves the lease to one that can.
    async fn check_ready(&self) -> Result<(), TaskError>;

    /// Works on from the follower's progress, and updates it, until `stop`. It is dropped when the
    /// lease is lost or someone else changes the progress, and may then be run again.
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
    /// It outlives an outage that keeps it from being saved.
    current: parking_lot::Mutex<Current<P>>,
    checkpoint: Mutex<Checkpoint>,
    wants_save: Notify,
    wants_refresh: Notify,
}

#[derive(Default)]
struct Current<P> {
    progress: P,
    updates: u64,
    saved_updates: u64,
    is_leading: bool,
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

    /// The progress is saved soon after.
    pub fn update<T>(&self, change: impl FnOnce(&mut P) -> T) -> T {
        self.wants_save.notify_one();
        self.update_quietly(change)
    }

    /// For a change whose loss would repeat no work that anyone sees.
    pub fn update_quietly<T>(&self, change: impl FnOnce(&mut P) -> T) -> T {
        let mut current = self.current.lock();
        current.updates += 1;
        change(&mut current.progress)
    }

    /// For a change to a part of the progress that is never saved.
    pub fn touch_cache<T>(&self, change: impl FnOnce(&mut P) -> T) -> T {
        change(&mut self.current.lock().progress)
    }

    /// Has the follower look for a change by someone else now, and not only at its next save.
    pub fn refresh_soon(&self) {
        self.wants_refresh.notify_one();
    }

    /// For a job that must not act on a change before it is durable. Returns false if someone else
    /// has changed the progress. The job should then return, and is run again on theirs.
    pub async fn save_now(&self) -> Result<bool> {
        Ok(!self.save().await?)
    }

    /// Runs `job` whenever this node holds the lease. At `stop` it saves the progress and gives the
    /// lease up, so that another node goes on at once, and repeats nothing.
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
            self.current.lock().is_leading = true;
            let ended = tokio::select! {
                ended = job.follow(self, stop) => ended,
                lost = lease.renew_until_lost() => lost.map_err(Into::into),
                changed = self.save_until_changed_by_another() => changed.map_err(Into::into),
            };
            self.current.lock().is_leading = false;
            self.save().await?;
            ended?;
        }
        Ok(())
    }

    async fn save_until_changed_by_another(&self) -> Result<()> {
        loop {
            tokio::select! {
                () = self.wants_save.notified() => {}
                () = sleep(QUIET_SAVE_INTERVAL) => {}
                () = self.wants_refresh.notified() => {
                    if self.refresh().await? {
                        return Ok(());
                    }
                }
            }
            if let Some(SaveLimit(ticks)) = &self.save_limit {
                ticks.lock().await.tick().await;
            }
            if self.save().await? {
                return Ok(());
            }
            sleep(SAVE_INTERVAL).await;
        }
    }

    /// Returns whether someone else has changed the progress. Theirs then stands.
    async fn refresh(&self) -> Result<bool> {
        Ok(self.adopt(self.checkpoint.lock().await.refresh().await?))
    }

    /// Returns the same as [`Self::refresh`].
    async fn save(&self) -> Result<bool> {
        let mut checkpoint = self.checkpoint.lock().await;
        let (json, updates) = match &*self.current.lock() {
            current if current.updates == current.saved_updates => return Ok(false),
            current => (json::to_string(&current.progress), current.updates),
        };
        let theirs = checkpoint.save(json).await?;
        self.current.lock().saved_updates = updates;
        Ok(self.adopt(theirs))
    }

    fn adopt(&self, theirs: Option<P>) -> bool {
        let Some(theirs) = theirs else { return false };
        let mut current = self.current.lock();
        (current.progress, current.saved_updates) = (theirs, current.updates);
        true
    }
}
