//! The backup's tasks on a node, and what requests and erasures wait for.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::OptionFuture;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Backup, Destination,
    error::{BucketError, Result},
    journal::Journal,
    ownership::Revisions,
    uploader::Uploader,
};
use crate::{
    features::erasure::StoreCopy,
    http::{Problem, WriteGate},
    runtime::outage::{LogThrottle, TaskError, exponential_backoff},
    storage::log::{Follower, FollowerJob},
};

/// A synchronous write gets a 503 if the backup does not have it within this time.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// A stopping node tries this long for the lease, in case the backup's node has stopped before it.
const LAST_CHANCE: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// After a run of this length, the next failure counts as a new outage.
const STEADY_RUN: Duration = Duration::from_secs(10);

struct Job<'a> {
    backup: &'a Backup,
    stop: CancellationToken,
}

impl Backup {
    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> Result<(), TaskError> {
        let (job, ended) = (Job { backup: &self, stop }, CancellationToken::new());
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

    async fn upload(&self, stop: &CancellationToken) -> Result<()> {
        let (Destination { bucket, identity, .. }, store) =
            (&self.destination, &*self.source.store);
        let tip = identity.check(bucket, store).await?;
        let journal = Arc::new(Journal::claim(bucket, tip, identity).await?);
        let upload = async { Uploader::resume(self, journal.clone()).await?.run(stop).await };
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
        }
    }
}

#[async_trait]
impl FollowerJob<Revisions> for Job<'_> {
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
        let (mut pauses, mut log) =
            (exponential_backoff(FIRST_PAUSE, MAX_PAUSE), LogThrottle::default());
        loop {
            let (started, is_last) = (Instant::now(), self.stop.is_cancelled());
            match self.backup.upload(&self.stop).await {
                Ok(()) => break,
                Err(BucketError::NotOurs(cause)) => return Err(TaskError::Fatal(cause)),
                Err(BucketError::Conflict) if !is_last => continue,
                Err(error) => {
                    if log.is_due() || is_last {
                        tracing::error!(cause = error.to_string(), "the backup is failing");
                    }
                    self.backup.report_failure(error.to_string());
                }
            }
            if is_last {
                break;
            }
            if started.elapsed() > STEADY_RUN {
                pauses = exponential_backoff(FIRST_PAUSE, MAX_PAUSE);
            }
            self.stop.run_until_cancelled(sleep(pauses.next().unwrap_or(MAX_PAUSE))).await;
        }
        ended.cancel();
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

    async fn pass(&self) -> Result<(), Problem> {
        timeout(WRITE_TIMEOUT, self.commits.pass()).await.map_err(|_| {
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
