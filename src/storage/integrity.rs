//! Notices when the store has been changed under us, or has stopped taking writes.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{Appender, Order, Result, Select, Store, StoreError, Tail, state};
use crate::{
    event::Seq,
    health::{Check, Health},
    outage::{Outage, TaskError},
};

const INTERVAL: Duration = Duration::from_secs(1);
/// Shorter, so that the node is ready again as soon as the store is.
const INTERVAL_WHILE_FAILING: Duration = Duration::from_millis(100);
/// As long as a sender waits for a write.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// The store's head, which must not be below a seq that is known to have been committed.
pub(super) async fn head_at_least(store: &dyn Store, known: Seq) -> Result<Seq> {
    let mut head = store.head().await?;
    if head < known {
        // Just after an election, a read can be a moment behind.
        store.settle().await?;
        head = store.head().await?;
    }
    if head < known {
        return Err(StoreError::Lost(format!(
            "it had reached seq {known}, and now ends at {head}"
        )));
    }
    Ok(head)
}

pub struct Watchdog {
    pub store: Arc<dyn Store>,
    pub tail: Arc<Tail>,
    pub appender: Arc<Appender>,
    pub health: Arc<Health>,
}

impl Watchdog {
    /// Puts back the indexes that have been dropped, unless entries went with them. The log is
    /// known to have reached the seq `known`.
    pub async fn check_schema(store: &dyn Store, known: Seq) -> Result<()> {
        let missing = store.missing_schema().await?.join(", ");
        if missing.is_empty() {
            return Ok(());
        }
        match head_at_least(store, known).await {
            // SQLite has no such table.
            Err(StoreError::Denied(cause)) => return Err(StoreError::Lost(cause)),
            head => head?,
        };
        // A node that was appending makes a dropped collection anew, and goes on at its old head.
        let rest = Select::Range(state::TRIMMED.load(store).await?.through + 1..=i64::MAX as Seq);
        let oldest = match store.read(rest, Order::OldestFirst, 1).await {
            Err(StoreError::Damaged(_)) => None,
            page => page?.pop().map(|entry| entry.seq()),
        };
        // The mark is read again, since retention moves it before it removes anything.
        let trimmed = state::TRIMMED.load(store).await?.through;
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
            let silent = || StoreError::Unavailable(format!("no write within {PROBE_TIMEOUT:?}"));
            let probe =
                timeout(PROBE_TIMEOUT, self.probe()).await.unwrap_or_else(|_| Err(silent()));
            self.health.record(Check::StoreProbe, &probe);
            match probe {
                Ok(true) => sleep(INTERVAL).await,
                Ok(false) => self.restore().await?,
                Err(error @ StoreError::Unavailable(_)) => {
                    outage.log(&error);
                    sleep(INTERVAL_WHILE_FAILING).await;
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Returns whether the schema is whole.
    async fn probe(&self) -> Result<bool> {
        if !self.store.missing_schema().await?.is_empty() {
            return Ok(false);
        }
        self.store.check_writable().await.map(|()| true)
    }

    /// Without the index on ids an event could be stored twice, so this node appends nothing until
    /// it is back, however long it takes to build.
    async fn restore(&self) -> Result<()> {
        let (_paused, mut outage) = (self.appender.pause().await, Outage::new("watchdog"));
        loop {
            match Self::check_schema(&*self.store, self.tail.heard()).await {
                Err(error @ (StoreError::Unavailable(_) | StoreError::Denied(_))) => {
                    self.health.record(Check::StoreProbe, &Err::<(), _>(&error));
                    outage.pause(&error).await;
                }
                outcome => return outcome,
            }
        }
    }
}
