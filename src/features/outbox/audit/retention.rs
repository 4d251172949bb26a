//! Removes old audit lines, if `retention.audit_max_age` is set.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::Deserialize;

use crate::{
    event::Seq,
    runtime::outage::TaskError,
    storage::{
        AuditLine, Order, Result, Store,
        log::{
            Age,
            damage::{Salvaged, salvage},
        },
        trimming::{Step, Trimming},
    },
};

const STEP_LINES: usize = 500;

pub struct AuditRetention {
    pub store: Arc<dyn Store>,
    pub max_age: Duration,
}

#[derive(Default)]
struct AuditCursor {
    removed: Seq,
    /// The lines after `removed` and up to here are of unknown age, such as those dated in the
    /// future. They are removed together with the next old line.
    passed: Seq,
}

impl AuditRetention {
    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        let (mut cursor, mut trimming) = (AuditCursor::default(), Trimming::of("audit lines"));
        loop {
            trimming.run_step(self.step(&mut cursor)).await?;
        }
    }

    async fn step(&self, AuditCursor { removed, passed }: &mut AuditCursor) -> Result<Step> {
        let read = |range, limit| self.store.audit(range, Order::OldestFirst, limit);
        let (before, mut last_old) = (*passed, None);
        let rest = before + 1..=self.store.head().await?;
        match salvage(rest, Order::OldestFirst, STEP_LINES, read).await? {
            Salvaged::Damaged(range) => *passed = *range.end(),
            Salvaged::Intact(lines) => {
                for line in lines {
                    match time_of(&line).map_or(Age::Unknown, |at| Age::of(at, self.max_age)) {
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
        Ok(if *passed > before { Step::Progressed } else { Step::Idle })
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
