//! The `audit` handler: each fact is kept once, under its seq, past the log's retention.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use uuid::Uuid;

use super::{Failure, Handler, Manner, Received};
use crate::{
    event::time,
    storage::{AuditLine, AuditStore},
};

pub struct Audit {
    pub store: Arc<dyn AuditStore>,
    pub log: Uuid,
}

#[async_trait]
impl Handler for Audit {
    async fn handle(&self, facts: &[Received]) -> Result<(), Failure> {
        let added_at = Some(time::now());
        let lines = facts.iter().map(|Received { heading, json }| match heading.log == self.log {
            true => Ok(AuditLine { seq: heading.seq, fact: json.clone(), added_at }),
            // It would take the place of this log's fact of the same seq.
            false => Err(Failure::Invalid(format!("it is a fact of another log, {}", heading.log))),
        });
        let added = self.store.add_audit(lines.collect::<Result<_, _>>()?).await;
        added.map_err(|error| Failure::Away { cause: error.to_string(), retry_after: None })
    }

    fn manner(&self) -> Manner {
        Manner { batch: 32, longest_pause: Duration::from_secs(1), finishes_when_overdue: true }
    }
}
