//! The `audit` handler.

use std::time::Duration;

use async_trait::async_trait;

use super::Audit;
use crate::{
    event::time,
    outbox::{Failure, Handler, HandlerOptions, Received},
    storage::AuditLine,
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
        added.map_err(|error| Failure::Unavailable { cause: error.to_string(), retry_after: None })
    }

    fn options(&self) -> HandlerOptions {
        HandlerOptions { batch: 32, max_pause: Duration::from_secs(1), finishes_when_overdue: true }
    }
}
