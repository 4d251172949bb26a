//! The `audit` handler.

use async_trait::async_trait;

use super::Audit;
use crate::{
    event::time,
    outbox::{Failure, Handler, HandlerOptions, Received},
    storage::{AuditLine, StoreError},
};

#[async_trait]
impl Handler for Audit {
    async fn handle(&self, facts: &[Received]) -> Result<(), Failure> {
        let added_at = Some(time::now());
        let lines = facts.iter().map(|Received { header, json }| {
            if header.log == self.log {
                Ok(AuditLine { seq: header.seq, fact: json.clone(), added_at })
            } else {
                // It would take the place of this log's fact with the same seq.
                Err(Failure::Invalid(format!("it is a fact of another log, {}", header.log)))
            }
        });
        let added = self.store.add_audit(lines.collect::<Result<_, _>>()?).await;
        added.map_err(|error| match error {
            StoreError::Damaged(_) => Failure::Failed(error.to_string()),
            _ => Failure::Unavailable(error.to_string()),
        })
    }

    fn options(&self) -> HandlerOptions {
        HandlerOptions { batch: 32, finishes_when_overdue: true }
    }
}
