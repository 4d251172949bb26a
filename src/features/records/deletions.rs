//! Marks the versions of deleted records, so that a listing passes them without reading them.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{
    event::{Filter, RECORD_TYPE, RecordKey, Seq},
    runtime::outage::TaskError,
    storage::{
        Result, SaveOutcome, StateStore, Store, StoreError,
        log::{Follower, FollowerJob, Lease, LogRead, Reader, Readers, Tail},
    },
};

/// Of the lease, and of the progress.
const NAME: &str = "deletions";
/// It stays this far behind the head, so that a listing is seldom overtaken.
const DELAY: Duration = Duration::from_secs(1);
const PAGE_ENTRIES: usize = 2000;

#[derive(Default, Serialize, Deserialize)]
pub struct DeletionProgress {
    cursor: Seq,
    /// No later tombstone has been acted on. It is saved before the marks are made.
    announced: Seq,
}

pub struct Deletions {
    store: Arc<dyn Store>,
    tail: Arc<Tail>,
    records: Arc<Reader>,
    follower: Follower<DeletionProgress>,
}

impl Deletions {
    pub fn new(store: Arc<dyn Store>, readers: &Readers) -> Self {
        let follower = Follower::new(store.clone(), Lease::new(store.clone(), NAME), NAME);
        let records =
            readers.reader(Filter { types: vec![RECORD_TYPE.into()], ..Filter::default() });
        Self { store, tail: readers.tail.clone(), records, follower }
    }

    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> Result<(), TaskError> {
        self.follower.run(&*self, &stop).await
    }

    /// Whether a record that was still there at `seq` may be marked by now.
    pub(super) async fn are_marked_past(store: &dyn StateStore, seq: Seq) -> Result<bool> {
        let Some(stored) = store.state_value(NAME).await? else { return Ok(false) };
        Ok(serde_json::from_str::<DeletionProgress>(&stored.value)?.announced > seq)
    }

    /// Returns if someone else has changed the progress.
    async fn mark(&self) -> Result<(), TaskError> {
        let mut head = 0;
        loop {
            let cursor = self.follower.read(|progress| progress.cursor);
            if cursor >= head {
                self.records.wait_past(cursor).await;
                head = self.tail.head();
                sleep(DELAY).await;
            }
            let (entries, through) =
                match self.records.read(cursor + 1..=head, PAGE_ENTRIES).await? {
                    LogRead::Entries { entries, through } => (entries, through),
                    LogRead::Trimmed(through) | LogRead::Damaged(through) => (Vec::new(), through),
                };
            let tombstones = entries.iter().filter_map(|entry| {
                Some((
                    entry.record_change().filter(|change| change.value.is_none())?.key,
                    entry.seq(),
                ))
            });
            let tombstones: Vec<_> = tombstones.collect();
            if !tombstones.is_empty() {
                self.follower
                    .update(|progress| progress.announced = progress.announced.max(through));
                if self.follower.save_now().await? == SaveOutcome::Conflict {
                    return Ok(());
                }
                // Tombstones are marked last, or a listing in between would show the old values.
                let older = tombstones.iter().map(|(key, seq)| (key.clone(), seq - 1)).collect();
                match self.mark_in_turn([older, tombstones]).await {
                    // What is not marked is only slower to list.
                    Err(StoreError::Damaged(_)) => {}
                    marked => marked?,
                }
            }
            self.follower.update_quietly(|progress| progress.cursor = through);
        }
    }

    async fn mark_in_turn(&self, steps: [Vec<(RecordKey, Seq)>; 2]) -> Result<()> {
        for versions in steps {
            self.store.mark_deleted(versions).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl FollowerJob<DeletionProgress> for Deletions {
    async fn check_ready(&self) -> Result<(), TaskError> {
        Ok(())
    }

    async fn follow(
        &self,
        _: &Follower<DeletionProgress>,
        stop: &CancellationToken,
    ) -> Result<(), TaskError> {
        stop.run_until_cancelled(self.mark()).await.unwrap_or(Ok(()))
    }
}
