//! How far the backup has come, for `/stats` and for a synchronous backup's effect on readiness.

use std::{convert::Infallible, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use utoipa::ToSchema;

use super::Backup;
use crate::{
    event::Seq,
    runtime::health::Check,
    storage::{
        Order, Result, Select,
        state::{self, Slot},
    },
};

/// On a shared store, the backup's node saves its progress here for the other nodes.
const PROGRESS: Slot<BackupProgress> = Slot::new("backup-progress");
const SHARING_INTERVAL: Duration = Duration::from_millis(250);
const READ_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct BackupProgress {
    through: Option<Seq>,
    /// Since when the backup has been failing, and the latest cause.
    failure: Option<(Timestamp, String)>,
    warning: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BackupStatus {
    /// The last seq that the backup has. It is null until this node has reached the backup.
    #[schema(required)]
    pub through: Option<u64>,
    /// The age of the oldest entry that the backup lacks, or for how long it has been failing.
    #[schema(required)]
    pub lag_seconds: Option<f64>,
    /// Why the backup is failing, while it is.
    #[schema(required)]
    pub error: Option<String>,
}

impl Backup {
    pub async fn status(&self) -> BackupStatus {
        let BackupProgress { through, failure, warning } = self.progress.lock().clone();
        let (failing_since, error) = failure.unzip();
        // The time is taken first, so that a backup which lacks nothing has a lag of exactly 0.
        let now = Timestamp::now();
        let lacking_since = timeout(READ_TIMEOUT, self.time_of_entry_after(through)).await;
        let lacking_since = lacking_since.ok().and_then(Result::ok).flatten();
        let since = lacking_since.into_iter().chain(failing_since).min();
        let lag = |since| now.duration_since(since).as_millis().max(0) as f64 / 1000.0;
        BackupStatus { through, lag_seconds: since.map(lag), error: error.or(warning) }
    }

    /// Returns the present time if no entry follows `through`.
    async fn time_of_entry_after(&self, through: Option<Seq>) -> Result<Option<Timestamp>> {
        let Some(through) = through else { return Ok(None) };
        let (store, head) = (&self.source.store, self.source.readers.tail.head());
        if through >= head {
            return Ok(Some(Timestamp::now()));
        }
        let next = store.read(Select::Range(through + 1..=head), Order::OldestFirst, 1).await?;
        Ok(next.first().map(|entry| entry.processed.enriched_at))
    }

    /// `warning` is shown as the backup's error, but holds up no write.
    pub(super) fn report_success(&self, through: Seq, warning: Option<String>) {
        self.report_recovery();
        self.set_progress(BackupProgress { through: Some(through), failure: None, warning });
    }

    pub(super) fn report_recovery(&self) {
        let progress = self.progress.lock().clone();
        if progress.failure.is_some() {
            tracing::info!("the backup works again");
            self.set_progress(BackupProgress { failure: None, ..progress });
        }
    }

    pub(super) fn report_failure(&self, cause: String) {
        if self.failure_log.lock().is_due() {
            tracing::error!(cause, "the backup is failing");
        }
        let mut progress = self.progress.lock().clone();
        let since = progress.failure.map_or_else(Timestamp::now, |(since, _)| since);
        progress.failure = Some((since, cause));
        self.set_progress(progress);
    }

    pub(super) fn failure(&self) -> Option<String> {
        self.progress.lock().failure.clone().map(|(_, cause)| cause)
    }

    fn set_progress(&self, progress: BackupProgress) {
        if self.is_synchronous() {
            let outcome = progress.failure.as_ref().map_or(Ok(()), |(_, cause)| Err(cause));
            self.health.record(Check::Backup, &outcome);
        }
        *self.progress.lock() = progress;
    }

    pub(super) async fn save_progress(&self) -> Result<()> {
        let progress = self.progress.lock().clone();
        PROGRESS.save(&*self.source.store, state::latest(), &progress).await
    }

    /// Saves the progress while the backup runs on this node, and otherwise loads it.
    pub(super) async fn share_progress(&self) -> Result<Infallible> {
        let (store, mut saved) = (&*self.source.store, None);
        loop {
            if self.follower.is_leading() {
                let progress = self.progress.lock().clone();
                if saved.as_ref() != Some(&progress) {
                    self.save_progress().await?;
                    saved = Some(progress);
                }
            } else {
                let stored = PROGRESS.load(store).await?;
                if !self.follower.is_leading() {
                    self.set_progress(stored);
                }
                saved = None;
            }
            sleep(SHARING_INTERVAL).await;
        }
    }
}
