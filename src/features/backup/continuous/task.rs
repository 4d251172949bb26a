//! The backup's tasks on a node, and what requests and erasures wait for.

use std::{convert::Infallible, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::OptionFuture;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Backup, Destination,
    error::{BucketError, Result},
    journal::{Journal, OutagePolicy},
    ownership::Revisions,
    uploader::Uploader,
};
use crate::{
    features::erasure::StoreCopy,
    http::{Problem, WriteGate, WriteKind},
    runtime::outage::TaskError,
    storage::{
        StoreError,
        log::{Follower, FollowerJob},
    },
};

/// A synchronous write gets a 503 if the backup does not have it within this time.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// A write that only a checkpoint records may wait for two of them, which are slow on a large store.
const STEERING_TIMEOUT: Duration = Duration::from_secs(120);
/// A stopping node tries this long for the lease, in case the backup's node has stopped before it.
const LAST_CHANCE: Duration = Duration::from_secs(1);
const OUTAGE_PAUSE: Duration = Duration::from_secs(1);
/// Each attempt takes a snapshot and many requests, so a fault that needs an operator gets few.
const FAULT_PAUSE: Duration = Duration::from_secs(30);

#[derive(Clone)]
struct Job {
    backup: Arc<Backup>,
    stop: CancellationToken,
}

impl Backup {
    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> Result<(), TaskError> {
        let (job, ended) = (Job { backup: self.clone(), stop }, CancellationToken::new());
        let give_up = async {
            job.stop.cancelled().await;
            sleep(LAST_CHANCE).await;
            ended.cancel();
            std::future::pending().await
        };
        tokio::select! {
            outcome = self.follower.run(&job, &ended) => outcome,
            never = give_up => never,
        }
    }

    /// Runs on every node of a shared store, and connects it to the backup's node.
    pub async fn connect_nodes(self: Arc<Self>) -> Result<(), TaskError> {
        let (store, is_here) = (&*self.source.store, || self.follower.is_leading());
        let Err(error) = tokio::try_join!(
            self.share_progress(),
            self.commits.ask_other_node(store, is_here),
            self.purges.ask_other_node(store, is_here),
        );
        Err(error.into())
    }

    async fn upload(&self, job: &Job) -> Result<()> {
        let (Destination { bucket, identity, .. }, store) =
            (&self.destination, &*self.source.store);
        let tip = identity.check(bucket, store).await?;
        let journal = Arc::new(Journal::claim(bucket, tip, identity, Arc::new(job.clone())).await?);
        let upload = async { Uploader::resume(self, journal.clone()).await?.run(&job.stop).await };
        let commits = (store.is_shared() && self.is_synchronous()).then_some(&self.commits);
        let purges = store.is_shared().then_some(&self.purges);
        let [commits, purges] = [commits, purges].map(|barrier| {
            OptionFuture::from(barrier.map(|barrier| barrier.answer_other_nodes(store)))
        });
        tokio::select! {
            biased;
            ended = upload => ended,
            Err(error) = journal.keep_alive() => Err(error),
            Some(Err(error)) = commits => Err(error.into()),
            Some(Err(error)) = purges => Err(error.into()),
            never = self.report_stalls() => match never {},
        }
    }

    /// A backup that fails no request can still keep synchronous writes waiting, above all while it
    /// uploads a large store for the first time.
    async fn report_stalls(&self) -> Infallible {
        loop {
            self.commits.wait_for_caller().await;
            let served = self.commits.wait_until_served(self.commits.last_ticket());
            if timeout(WRITE_TIMEOUT, served).await.is_err() && self.failure().is_none() {
                self.report_failure(format!(
                    "no commit has been made for {WRITE_TIMEOUT:?}: the backup is still being \
                     uploaded, or the bucket is slow"
                ));
            }
        }
    }
}

impl OutagePolicy for Job {
    fn should_retry(&self, error: &BucketError) -> bool {
        self.backup.report_failure(error.to_string());
        !self.stop.is_cancelled()
    }

    fn note_recovery(&self) {
        self.backup.report_recovery();
    }
}

#[async_trait]
impl FollowerJob<Revisions> for Job {
    async fn check_ready(&self) -> Result<(), TaskError> {
        Ok(())
    }

    /// An outage of the bucket is waited out here. The supervisor would report it as a fault of the
    /// node, and take the node out of service.
    async fn follow(
        &self,
        _: &Follower<Revisions>,
        ended: &CancellationToken,
    ) -> Result<(), TaskError> {
        loop {
            let is_last = self.stop.is_cancelled();
            let (pause, cause) = match self.backup.upload(self).await {
                Ok(()) => break,
                Err(BucketError::NotOurs(cause)) => return Err(TaskError::Fatal(cause)),
                Err(error @ BucketError::Damaged { .. }) => (
                    FAULT_PAUSE,
                    format!("{error}. To begin a new backup, give BACKUP_URL a new prefix"),
                ),
                Err(
                    error @ (BucketError::Refused(_) | BucketError::Store(StoreError::Damaged(_))),
                ) => (FAULT_PAUSE, error.to_string()),
                Err(error) => (OUTAGE_PAUSE, error.to_string()),
            };
            if is_last {
                tracing::error!(cause, "the backup lacks the last changes");
                break;
            }
            self.backup.report_failure(cause);
            self.stop.run_until_cancelled(sleep(pause)).await;
        }
        ended.cancel();
        // The next node must not start from a failure that is over.
        if self.backup.source.store.is_shared() {
            self.backup.save_progress().await?;
        }
        Ok(())
    }
}

#[async_trait]
impl WriteGate for Backup {
    fn check_open(&self) -> Result<(), Problem> {
        // The cause names the bucket, which is not for every sender to know.
        let failing = |_| Err(Problem::unavailable("the synchronous backup is failing"));
        self.failure().map_or(Ok(()), failing)
    }

    async fn pass(&self, kind: WriteKind) -> Result<(), Problem> {
        let (barrier, limit) = match kind {
            WriteKind::Ordinary => (&self.commits, WRITE_TIMEOUT),
            WriteKind::Steering => (&self.purges, STEERING_TIMEOUT),
        };
        timeout(limit, barrier.pass()).await.map_err(|_| {
            Problem::unavailable("the write is stored, but the synchronous backup lacks it so far")
        })
    }
}

#[async_trait]
impl StoreCopy for Backup {
    async fn purge(&self) {
        self.purges.pass().await;
    }
}
