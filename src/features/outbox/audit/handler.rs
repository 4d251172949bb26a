//! The `audit` handler.

use async_trait::async_trait;

use super::Audit;
use crate::{
    event::time,
    features::outbox::{Failure, Handler, HandlerOptions, Received},
    storage::{AuditLine, LogStore, StoreError},
};

impl Audit {
    /// A fact may come after its entry was erased. An erasure changes the entry and then removes the
    /// line, and this adds the line and then reads the entry, so one of the two sees the other.
    async fn add(&self, lines: Vec<AuditLine>) -> Result<(), StoreError> {
        let seqs: Vec<_> = lines.iter().map(|line| line.seq).collect();
        self.store.add_audit(lines).await?;
        let log: &dyn LogStore = &*self.store;
        let erased = log.erased_among(&seqs).await?;
        if erased.is_empty() { Ok(()) } else { self.store.remove_audit_lines(erased).await }
    }
}

#[async_trait]
impl Handler for Audit {
    async fn handle(&self, facts: &[Received]) -> Result<(), Failure> {
        let added_at = Some(time::now());
        let lines = facts.iter().map(|Received { header, json }| {
            if self.lineage.shared_with(header.log) >= Some(header.seq) {
                Ok(AuditLine { seq: header.seq, fact: json.clone(), added_at })
            } else {
                // It would take the place of this log's fact with the same seq.
                Err(Failure::Invalid(format!("it is a fact of another log, {}", header.log)))
            }
        });
        let added = self.add(lines.collect::<Result<_, _>>()?).await;
        added.map_err(|error| match error {
            StoreError::Damaged(_) => Failure::Failed(error.to_string()),
            _ => Failure::Unavailable(error.to_string()),
        })
    }

    fn options(&self) -> HandlerOptions {
        HandlerOptions { batch: 32, finishes_when_overdue: true }
    }
}
