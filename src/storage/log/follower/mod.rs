//! A stored cursor under a named lease, for work that must see every entry, on one node at a time.
//!
//! The lease only keeps nodes from duplicating work. Ordering does not depend on it: any holder
//! starts from a seq whose work is done and skips none, so even two holders at once produce only
//! duplicates.

mod cursor;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::{
    sync::{Mutex, watch},
    time::sleep,
};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::{
    event::Seq,
    outage::TaskError,
    storage::{Result, Store},
};
use cursor::StoredCursor;

const LEASE_TERM: Duration = Duration::from_secs(3);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
const LEASE_POLL: Duration = Duration::from_millis(500);
/// After a crash, about this much work is repeated.
const SAVE_INTERVAL: Duration = Duration::from_millis(50);

#[async_trait]
pub trait FollowerJob: Send + Sync {
    /// Checked before taking the lease, so that a node that cannot do the job leaves it to another.
    async fn check_ready(&self) -> Result<(), TaskError>;

    /// Works through the entries after the follower's cursor, and advances it, until `stop`. It is
    /// dropped when the lease is lost or someone else moves the cursor, and may then be run again.
    async fn follow(&self, follower: &Follower, stop: &CancellationToken) -> Result<(), TaskError>;
}

pub struct Follower {
    store: Arc<dyn Store>,
    lease: String,
    holder: Uuid,
    /// The work up to this seq is done. Kept in memory, so progress survives a store outage.
    cursor: watch::Sender<Seq>,
    stored: Mutex<StoredCursor>,
}

impl Follower {
    /// The cursor is kept in the store's state, under `cursor_key`.
    pub fn new(store: Arc<dyn Store>, lease: &str, cursor_key: &str) -> Self {
        Self {
            stored: Mutex::new(StoredCursor::new(store.clone(), cursor_key.into())),
            store,
            lease: lease.into(),
            holder: Uuid::new_v4(),
            cursor: watch::Sender::new(0),
        }
    }

    pub fn cursor(&self) -> Seq {
        *self.cursor.borrow()
    }

    /// Records that the work up to `seq` is durably done. The cursor is saved soon after.
    pub fn advance(&self, seq: Seq) {
        self.cursor.send_replace(seq);
    }

    /// Runs `job` whenever this node holds the lease. On `stop` it saves the cursor and releases
    /// the lease, so that another node can take over at once without repeating anything.
    pub async fn run(
        &self,
        job: &dyn FollowerJob,
        stop: &CancellationToken,
    ) -> Result<(), TaskError> {
        while let Some(acquired) = stop.run_until_cancelled(self.take_lease(job)).await {
            acquired?;
            self.load_cursor().await?;
            let ended = tokio::select! {
                ended = job.follow(self, stop) => ended,
                lost = self.renew_lease_until_lost() => lost.map_err(Into::into),
                moved = self.save_cursor_until_moved() => moved.map_err(Into::into),
            };
            self.save_cursor().await?;
            self.store.lease(&self.lease, self.holder, Duration::ZERO).await?;
            ended?;
        }
        Ok(())
    }

    /// Removes the cursor and the lease from the store. Stop [`Self::run`] first.
    pub async fn delete(&self) -> Result<()> {
        self.stored.lock().await.delete().await?;
        self.advance(0);
        self.store.delete_lease(&self.lease).await
    }

    async fn take_lease(&self, job: &dyn FollowerJob) -> Result<(), TaskError> {
        loop {
            job.check_ready().await?;
            if self.store.lease(&self.lease, self.holder, LEASE_TERM).await? {
                return Ok(());
            }
            sleep(LEASE_POLL).await;
        }
    }

    async fn renew_lease_until_lost(&self) -> Result<()> {
        loop {
            sleep(RENEWAL_INTERVAL).await;
            if !self.store.lease(&self.lease, self.holder, LEASE_TERM).await? {
                tracing::warn!(lease = self.lease, "another node has taken the lease");
                return Ok(());
            }
        }
    }

    /// Progress that is only in memory is kept, unless someone else has moved the cursor.
    async fn load_cursor(&self) -> Result<()> {
        let mut stored = self.stored.lock().await;
        if stored.refresh().await? {
            self.advance(stored.seq());
        }
        Ok(())
    }

    async fn save_cursor_until_moved(&self) -> Result<()> {
        let mut cursor = self.cursor.subscribe();
        while self.save_cursor().await? {
            sleep(SAVE_INTERVAL).await;
            let _ = cursor.changed().await;
        }
        Ok(())
    }

    /// Returns false if someone else has moved the cursor, and then adopts their value.
    async fn save_cursor(&self) -> Result<bool> {
        let mut stored = self.stored.lock().await;
        let is_saved = stored.save(self.cursor()).await?;
        if !is_saved {
            self.advance(stored.seq());
        }
        Ok(is_saved)
    }
}
