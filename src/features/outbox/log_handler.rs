//! The `log` handler: a notification is a line in the process's log.

use async_trait::async_trait;

use super::{Failure, Handler, HandlerOptions, Received};
use crate::event::Classification;

pub struct LogHandler {
    pub subscriber: String,
}

#[async_trait]
impl Handler for LogHandler {
    async fn handle(&self, facts: &[Received]) -> Result<(), Failure> {
        for Received { header: fact, json } in facts {
            let [payload] = json.view().pick(["payload"]);
            tracing::info!(
                subscriber = self.subscriber,
                seq = fact.seq,
                kind = fact.kind,
                id = fact.id,
                classification = fact.classification.map(Classification::as_str),
                tombstone = payload.is_none(),
                traceparent = fact.traceparent,
                "notification"
            );
        }
        Ok(())
    }

    fn options(&self) -> HandlerOptions {
        HandlerOptions { batch: 32, ..HandlerOptions::default() }
    }
}
