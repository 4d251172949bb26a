//! Notices when the store has been changed under us, or has stopped taking writes.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{Appender, Tail, head::head_at_least};
use crate::{
    event::Seq,
    runtime::{
        health::{Check, Health},
        outage::{Outage, TaskError},
    },
    storage::{Order, Result, Select, Store, StoreError, state},
};

const INTERVAL: Duration = Duration::from_secs(1);
/// Shorter, so that the node is ready again as soon as the store is.
const INTERVAL_WHILE_FAILING: Duration = Duration::from_millis(100);
/// As long as a sender waits for a write.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

enum Schema {
    Complete,
    Incomplete,
}

pub struct Watchdog {
    pub store: Arc<dyn Store>,
    pub tail: Arc<Tail>,
    pub appender: Arc<Appender>,
    pub health: Arc<Health>,
}

impl Watchdog {
    /// Recreates dropped indexes, or fails if entries were lost along with them. `known` is a seq
    /// that the log is known to have reached.
    pub async fn check_schema(store: &dyn Store, known: Seq) -> Result<()> {
        let missing = store.missing_schema().await?.join(", ");
        if missing.is_empty() {
            return Ok(());
        }
        match head_at_least(store, known).await {
            // On SQLite, this means that the table itself was dropped.
            Err(StoreError::Denied(cause)) => return Err(StoreError::Lost(cause)),
            head => head?,
        };
        // A node that was appending recreates a dropped collection, and continues from its old
        // head, so the earlier entries are missing.
        let rest = Select::Range(state::trimmed_through(store).await? + 1..=i64::MAX as Seq);
        let oldest = match store.read(rest, Order::OldestFirst, 1).await {
            Err(StoreError::Damaged(_)) => None,
            page => page?.pop().map(|entry| entry.seq()),
        };
        // The mark is read again, since retention moves it before it removes anything.
        let trimmed = state::trimmed_through(store).await?;
        if let Some(oldest) = oldest.filter(|oldest| *oldest > trimmed + 1) {
            let cause = format!("the entries before seq {oldest} are gone, and so is: {missing}");
            return Err(StoreError::Lost(cause));
        }
        store.restore_schema().await?;
        tracing::error!(missing, "restored what had been dropped from the store");
        Ok(())
    }

    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        let mut outage = Outage::new("watchdog");
        loop {
            let timed_out =
                || StoreError::Unavailable(format!("no write within {PROBE_TIMEOUT:?}"));
            let probe =
                timeout(PROBE_TIMEOUT, self.probe()).await.unwrap_or_else(|_| Err(timed_out()));
            self.health.record(Check::StoreProbe, &probe);
            match probe {
                Ok(Schema::Complete) => sleep(INTERVAL).await,
                Ok(Schema::Incomplete) => self.restore().await?,
                Err(error @ StoreError::Unavailable(_)) => {
                    outage.log(&error);
                    sleep(INTERVAL_WHILE_FAILING).await;
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    async fn probe(&self) -> Result<Schema> {
        if !self.store.missing_schema().await?.is_empty() {
            return Ok(Schema::Incomplete);
        }
        self.store.check_writable().await.map(|()| Schema::Complete)
    }

    /// Without the index on ids an event could be stored twice, so this node appends nothing until
    /// it is back, however long it takes to build.
    async fn restore(&self) -> Result<()> {
        let (_lock, mut outage) = (self.appender.lock().await, Outage::new("watchdog"));
        loop {
            match Self::check_schema(&*self.store, self.tail.committed()).await {
                Err(error @ (StoreError::Unavailable(_) | StoreError::Denied(_))) => {
                    self.health.record(Check::StoreProbe, &Err::<(), _>(&error));
                    outage.pause(&error).await;
                }
                outcome => return outcome,
            }
        }
    }
}
