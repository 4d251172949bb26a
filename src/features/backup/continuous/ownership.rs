//! Decides whether a store may write to a backup.
//!
//! The store must have everything that the backup has. Before each commit that changes the content,
//! the store saves that commit's random revision. So the backup's revision is one of the two that
//! its owner knows, and is unknown to an older disk, to an owner that has been replaced, and to
//! another log.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};
use uuid::Uuid;

use super::{
    Bucket,
    error::{BucketError, Result},
    format::{COMMITS, Commit, ENTRIES, PARTS, Stamp},
    manifest::{NO_CHECKPOINT, read_tip},
};
use crate::storage::{StateStore, state::Slot};

pub(super) const REVISIONS: Slot<Revisions> = Slot::new("backup");
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A start waits this long for a bucket that does not answer.
const START_TIMEOUT: Duration = Duration::from_secs(3);
/// Object stores give times in whole seconds.
const CLOCK_RESOLUTION: Duration = Duration::from_secs(1);

/// The serialised form is part of the stored format.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Revisions {
    pub confirmed: Uuid,
    /// The revision of a commit that may or may not have reached the bucket.
    pub attempted: Uuid,
}

/// Who writes the commits.
#[derive(Clone)]
pub struct Identity {
    /// The name is the same for all nodes of a store, and differs for a copy of that store.
    pub name: String,
    pub lease: Duration,
}

impl Identity {
    /// Fails with [`BucketError::NotOurs`] if this store may not write to the backup. A bucket that
    /// cannot be read now must not keep the node from serving, so the backup's task checks again.
    pub async fn check_at_start(&self, bucket: &Bucket, store: &dyn StateStore) -> Result<()> {
        let check = async {
            let read = timeout(START_TIMEOUT, self.check_revision(bucket, store)).await;
            self.wait_for_turn(bucket, read.unwrap_or(Ok(None))?.as_ref()).await
        };
        match check.await {
            Err(error @ BucketError::NotOurs(_)) => Err(error),
            _ => Ok(()),
        }
    }

    /// Returns the newest stamp, once this store may write the commit after it.
    pub(super) async fn check(
        &self,
        bucket: &Bucket,
        store: &dyn StateStore,
    ) -> Result<Option<Stamp>> {
        let tip = self.check_revision(bucket, store).await?;
        // Entries that no checkpoint lists may be the rest of a backup that has lost its journal.
        let is_ours =
            tip.as_ref().is_some_and(|tip| tip.checkpoint.is_some() || tip.owner == self.name);
        if !is_ours && !bucket.list(ENTRIES).await?.is_empty() {
            return Err(bucket.damaged(COMMITS, NO_CHECKPOINT));
        }
        self.wait_for_turn(bucket, tip.as_ref()).await?;
        Ok(tip)
    }

    async fn check_revision(
        &self,
        bucket: &Bucket,
        store: &dyn StateStore,
    ) -> Result<Option<Stamp>> {
        loop {
            let known = REVISIONS.load(store).await?;
            let Some(tip) = read_tip(bucket).await? else { return Ok(None) };
            // If the revisions have changed meanwhile, another node of this store is committing.
            let is_moving = REVISIONS.load(store).await? != known;
            if [Uuid::nil(), known.confirmed, known.attempted].contains(&tip.revision)
                || (is_moving && tip.owner == self.name)
            {
                return Ok(Some(tip));
            }
            if !is_moving {
                return Err(BucketError::NotOurs(format!(
                    "the backup at {} is newer than this store, or is of another log: another node \
                     has taken it over, or this disk is an older copy. Nothing was overwritten. To \
                     restore the backup, start with an empty store. To go on from this store, run \
                     `throughline branch` and give BACKUP_URL a new prefix",
                    bucket.url()
                )));
            }
        }
    }

    /// Waits until the lease of another store has run out, and fails if that store commits again.
    pub(super) async fn wait_for_turn(&self, bucket: &Bucket, tip: Option<&Stamp>) -> Result<()> {
        let Some(tip) = tip.filter(|tip| tip.owner != self.name && !tip.lease.is_zero()) else {
            return Ok(());
        };
        let rest = tip.lease.saturating_sub(age_of(bucket, tip.number).await?);
        let deadline = Instant::now() + rest;
        if !rest.is_zero() {
            tracing::info!(seconds = rest.as_secs(), "waiting to see if the backup's owner lives");
        }
        while read_tip(bucket).await?.is_some_and(|newest| newest.number == tip.number) {
            if Instant::now() >= deadline {
                return Ok(());
            }
            sleep(POLL_INTERVAL).await;
        }
        Err(BucketError::NotOurs(format!(
            "another node is alive and owns the backup at {}. Stop that node, or give this one \
             another BACKUP_URL",
            bucket.url()
        )))
    }
}

/// Measures a commit's age by the bucket's clock, since this machine's may be wrong.
async fn age_of(bucket: &Bucket, number: u64) -> Result<Duration> {
    let probe = format!("{PARTS}/clock-{}", Uuid::new_v4().simple());
    bucket.put(&probe, Default::default()).await?;
    let commit = Commit::name(number);
    let times = tokio::try_join!(bucket.modified_at(&probe), bucket.modified_at(&commit));
    bucket.delete(&[probe]).await?;
    let age = match times? {
        (Some(now), Some(written)) => Duration::try_from(now.duration_since(written)).ok(),
        _ => None,
    };
    Ok(age.unwrap_or_default().saturating_sub(CLOCK_RESOLUTION))
}
