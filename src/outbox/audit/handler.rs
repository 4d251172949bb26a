//! The `audit` handler.

use async_trait::async_trait;

use super::Audit;
use crate::{
    event::{Entry, time},
    outbox::{Failure, Handler, HandlerOptions, Received},
    storage::{AuditLine, Order, Select, StoreError},
};

impl Audit {
    /// A fact may come after its entry was erased. An erasure changes the entry and then removes the
    /// line, and this adds the line and then reads the entry, so one of the two sees the other.
    async fn add(&self, lines: Vec<AuditLine>) -> Result<(), StoreError> {
        let mut seqs: Vec<_> = lines.iter().map(|line| line.seq).collect();
        self.store.add_audit(lines).await?;
        let mut limit = seqs.len();
        seqs.sort_unstable();
        while !seqs.is_empty() {
            let wanted = &seqs[..limit.min(seqs.len())];
            let read =
                self.store.read(Select::Seqs(wanted.into()), Order::OldestFirst, wanted.len());
            let entries = match read.await {
                Err(StoreError::Damaged(_)) if wanted.len() > 1 => {
                    limit = 1;
                    continue;
                }
                Err(StoreError::Damaged(_)) => Vec::new(),
                entries => entries?,
            };
            let erased: Vec<_> =
                entries.iter().filter(|entry| entry.processed.erased).map(Entry::seq).collect();
            if !erased.is_empty() {
                self.store.remove_audit_lines(erased).await?;
            }
            let reached = entries.last().map(Entry::seq).or(wanted.last().copied());
            seqs.retain(|seq| Some(*seq) > reached);
        }
        Ok(())
    }
}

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
