//! The owner's side of a backup: it appends commits, uploads objects, and deletes those that are no
//! longer needed.
//!
//! The lease only decides when another store may try to take over. Safety comes from the commits'
//! numbers: a new owner's claim takes the next number, so the old owner's next commit fails.

use std::{
    collections::{BTreeMap, HashSet},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, sleep_until},
};
use uuid::Uuid;

use super::{
    Bucket, Identity,
    error::{BucketError, Result},
    format::{COMMITS, Change, Commit, ENTRIES, Object, PARTS, Stamp},
    manifest::read_tip,
};

const MAX_CLAIMS: usize = 100;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Journal {
    pub bucket: Bucket,
    outages: Arc<dyn OutagePolicy>,
    tip: Mutex<Tip>,
    /// The size of every object that is known to be in the bucket, by name.
    objects: parking_lot::Mutex<BTreeMap<String, u64>>,
}

/// A write is repeated in place through an outage, so that the owner loses none of its work.
pub(super) trait OutagePolicy: Send + Sync {
    /// Takes note of a failed write, and returns whether to try it again.
    fn should_retry(&self, error: &BucketError) -> bool;

    fn note_recovery(&self) {}
}

struct Tip {
    stamp: Stamp,
    sent_at: Instant,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CommitKind {
    Addition,
    Checkpoint,
}

impl Journal {
    /// Takes the backup over, with the commit that follows `tip`.
    pub async fn claim(
        bucket: &Bucket,
        tip: Option<Stamp>,
        identity: &Identity,
        outages: Arc<dyn OutagePolicy>,
    ) -> Result<Self> {
        let tip = tip.unwrap_or_default();
        let mut stamp = Stamp { owner: identity.name.clone(), lease: identity.lease, ..tip };
        stamp.claims.push(stamp.number + 1);
        stamp.claims.drain(..stamp.claims.len().saturating_sub(MAX_CLAIMS));
        let tip = Mutex::new(Tip { stamp, sent_at: Instant::now() });
        let journal = Self { bucket: bucket.clone(), outages, tip, objects: Default::default() };
        journal.write(&mut *journal.tip.lock().await, |_| None).await?;

        let claim = Commit { stamp: journal.stamp().await, change: None };
        // If this node has stalled since it read `tip`, the claim's number may have been used and
        // deleted meanwhile.
        if read_tip(bucket).await?.is_some_and(|newest| newest.number != claim.stamp.number) {
            return Err(BucketError::Conflict);
        }
        match bucket.create(&Commit::name(claim.stamp.number), claim.encode()?).await {
            Err(BucketError::Conflict) => Ok(journal),
            Err(error) => Err(error),
            Ok(()) => Err(BucketError::NotOurs(format!(
                "the object store at {} ignores If-None-Match, so two nodes could overwrite each \
                 other's backup. Use a provider or a version that has conditional writes",
                bucket.url()
            ))),
        }
    }

    pub async fn stamp(&self) -> Stamp {
        self.tip.lock().await.stamp.clone()
    }

    pub async fn commit(&self, kind: CommitKind, revision: Uuid, change: Change) -> Result<()> {
        let fill = |stamp: &mut Stamp| {
            stamp.revision = revision;
            if kind == CommitKind::Checkpoint {
                stamp.checkpoint = Some(stamp.number);
            }
            Some(change)
        };
        self.write(&mut *self.tip.lock().await, fill).await
    }

    /// Writes the last commit of a clean stop. Another store may take over once `lease` has passed.
    pub async fn close(&self, lease: Duration) -> Result<()> {
        let set_lease = |stamp: &mut Stamp| {
            stamp.lease = lease;
            None
        };
        self.write(&mut *self.tip.lock().await, set_lease).await
    }

    /// Writes an empty commit whenever half of the lease has passed without any.
    pub async fn keep_alive(&self) -> Result<Infallible> {
        loop {
            sleep_until(self.renew_if_due().await?).await;
        }
    }

    /// Returns when the next renewal is due.
    async fn renew_if_due(&self) -> Result<Instant> {
        let mut tip = self.tip.lock().await;
        let period = tip.stamp.lease / 2;
        if tip.sent_at.elapsed() >= period && !period.is_zero() {
            self.write(&mut tip, |_| None).await?;
        }
        Ok(tip.sent_at + period)
    }

    async fn write(
        &self,
        tip: &mut Tip,
        fill: impl FnOnce(&mut Stamp) -> Option<Change>,
    ) -> Result<()> {
        let mut stamp = Stamp { number: tip.stamp.number + 1, ..tip.stamp.clone() };
        let commit = Commit { change: fill(&mut stamp), stamp };
        let (name, object) = (Commit::name(commit.stamp.number), commit.encode()?);
        let (bytes, sent_at) = (object.len() as u64, Instant::now());
        match self.through_outage(|| self.bucket.create(&name, object.clone())).await {
            // An earlier attempt has succeeded, though its answer was lost.
            Err(BucketError::Conflict)
                if self.bucket.get(&name).await.is_ok_and(|found| found == object) => {}
            created => created?,
        }
        self.objects.lock().insert(name, bytes);
        *tip = Tip { stamp: commit.stamp, sent_at };
        Ok(())
    }

    async fn through_outage<F: Future<Output = Result<()>>>(
        &self,
        write: impl Fn() -> F,
    ) -> Result<()> {
        let mut outcome = write().await;
        let has_failed = outcome.is_err();
        while let Err(error @ BucketError::Unreachable(_)) = &outcome {
            if !self.outages.should_retry(error) {
                return outcome;
            }
            sleep(RETRY_PAUSE).await;
            outcome = write().await;
        }
        if has_failed && matches!(outcome, Ok(()) | Err(BucketError::Conflict)) {
            self.outages.note_recovery();
        }
        outcome
    }

    /// An owner that wakes from a long freeze finds out that it has been replaced before it uploads.
    pub async fn upload(&self, object: &Object, content: Bytes) -> Result<()> {
        self.renew_if_due().await?;
        self.through_outage(|| self.bucket.put(&object.name, content.clone())).await?;
        self.objects.lock().insert(object.name.clone(), object.bytes);
        Ok(())
    }

    /// Finds out what the bucket has, which may include the uploads of an owner that has crashed.
    /// No upload may be in progress.
    pub async fn list_objects(&self) -> Result<()> {
        let (tip, mut objects) = (self.tip.lock().await, BTreeMap::new());
        // The commits come last, so that any object of a later owner comes with that owner's claim.
        for folder in [ENTRIES, PARTS, COMMITS] {
            self.bucket.remove_unfinished_files(folder);
            objects.extend(self.bucket.list(folder).await?);
        }
        // Only the latest claims are kept, so an owner that slept through more of them has found its
        // next number free. It must not go on to delete its successors' objects.
        if objects.keys().any(|name| Commit::number_of(name) > Some(tip.stamp.number)) {
            return Err(BucketError::Conflict);
        }
        *self.objects.lock() = objects;
        Ok(())
    }

    /// Whether the last listing or a later upload has shown this object, with its size.
    pub fn has(&self, object: &Object) -> bool {
        self.objects.lock().get(&object.name) == Some(&object.bytes)
    }

    /// Deletes the commits before the last checkpoint, and the other known objects that are not
    /// `needed`. No object of a later owner is ever known.
    pub async fn delete_all_but(&self, needed: HashSet<&str>) -> Result<()> {
        let Stamp { checkpoint, claims, .. } = self.stamp().await;
        let is_needed = |name: &str| match Commit::number_of(name) {
            Some(number) => Some(number) >= checkpoint || claims.contains(&number),
            None => needed.contains(name),
        };
        let garbage =
            self.objects.lock().extract_if(.., |name, _| !is_needed(name)).collect::<Vec<_>>();
        let names = Vec::from_iter(garbage.into_iter().map(|(name, _)| name));
        self.through_outage(|| self.bucket.delete(&names)).await
    }
}
