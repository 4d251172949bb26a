//! Removes old audit lines and dead letters, where the settings ask for it.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::Deserialize;
use tokio::time::{Instant, sleep};
use uuid::Builder;

use super::{
    AuditLine, DeadLetterStore, LetterQuery, Order, Result, Store, StoreError,
    damage::{Salvaged, salvage},
    retention::Age,
};
use crate::{
    event::Seq,
    outage::{Reminder, TaskError},
};

const STEP_LINES: usize = 500;
const IDLE: Duration = Duration::from_secs(1);

pub struct ArchiveRetention {
    pub store: Arc<dyn Store>,
    pub audit_max_age: Option<Duration>,
    pub dead_letters_max_age: Option<Duration>,
}

#[derive(Default)]
struct AuditCursor {
    removed: Seq,
    /// The lines between the two are dated in the future, and go with the next old one.
    passed: Seq,
}

impl ArchiveRetention {
    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        let (mut audit, mut reminder) = (AuditCursor::default(), Reminder::default());
        loop {
            let started = Instant::now();
            let mut is_busy = false;
            for step in [self.trim_audit(&mut audit).await, self.trim_letters().await] {
                match step {
                    Err(StoreError::Damaged(cause)) if reminder.is_due() => {
                        tracing::error!(cause, "old audit lines or dead letters cannot be removed");
                    }
                    Err(StoreError::Damaged(_)) => {}
                    step => is_busy |= step?,
                }
            }
            // Half of the time is left to ingestion, however much there is to remove.
            sleep(if is_busy { started.elapsed() } else { IDLE }).await;
        }
    }

    /// Returns whether it came any further.
    async fn trim_audit(&self, AuditCursor { removed, passed }: &mut AuditCursor) -> Result<bool> {
        let Some(max_age) = self.audit_max_age else { return Ok(false) };
        let read = |range, limit| self.store.audit(range, Order::OldestFirst, limit);
        let (before, mut last_old) = (*passed, None);
        let rest = before + 1..=self.store.head().await?;
        match salvage(rest, Order::OldestFirst, STEP_LINES, read).await? {
            Salvaged::Damaged(range) => *passed = *range.end(),
            Salvaged::Intact(lines) => {
                for line in lines {
                    match time_of(&line).map_or(Age::Unknown, |at| Age::of(at, max_age)) {
                        Age::Young => break,
                        Age::Old => last_old = Some(line.seq),
                        Age::Unknown => {}
                    }
                    *passed = line.seq;
                }
            }
        }
        if let Some(last_old) = last_old {
            self.store.remove_audit(std::mem::replace(removed, last_old) + 1..=last_old).await?;
        }
        Ok(*passed > before)
    }

    async fn trim_letters(&self) -> Result<bool> {
        let Some(max_age) = self.dead_letters_max_age else { return Ok(false) };
        let oldest_kept = Timestamp::now().checked_sub(max_age).unwrap_or_default();
        let millis = oldest_kept.as_millisecond().try_into().unwrap_or(0);
        // A letter's id begins with the time of its parking.
        let before = Some(Builder::from_unix_timestamp_millis(millis, &[0; 10]).into_uuid());
        let (letters, query): (&dyn DeadLetterStore, _) =
            (&*self.store, LetterQuery { before, ..LetterQuery::default() });
        Ok(letters.remove_some_letters(&query).await?.is_some())
    }
}

fn time_of(line: &AuditLine) -> Option<Timestamp> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Dated {
        occurred_at: Timestamp,
    }
    line.added_at.or_else(|| Some(serde_json::from_str::<Dated>(line.text()).ok()?.occurred_at))
}
