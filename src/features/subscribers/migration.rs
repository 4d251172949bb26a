//! In format 1 a webhook had a queue. The facts that still wait there move into its own list.
//!
//! The queue has every fact up to the relay's cursor that is still owed, also those whose entries
//! retention has taken. So up to that seq the subscriber reads its list, and from there on the log.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use uuid::Uuid;

use super::{
    DeliveryProgress,
    definition::Definition,
    fact::{Content, ReadyFact},
};
use crate::{
    broker::Keeper,
    config::SubscriberSpec,
    event::Seq,
    features::dead_letters::{Parking, Reason},
    runtime::outage::TaskError,
    storage::{
        Result, Store,
        lists::{Admission, ListKind, Positions},
    },
};

/// Puts facts that come as messages into one subscriber's lists.
pub struct Adoption {
    pub(super) store: Arc<dyn Store>,
    pub(super) name: String,
    pub(super) id: Uuid,
    pub(super) log: Uuid,
    /// `None` has every fact sent again, whatever its seq.
    pub(super) queued_through: Option<Seq>,
}

impl Adoption {
    /// For an import. A webhook that the backup does not have is made, to go on from `relayed`.
    pub async fn for_import(
        store: Arc<dyn Store>,
        spec: &SubscriberSpec,
        log: Uuid,
        relayed: Seq,
    ) -> Result<Self> {
        let definition = match Definition::load(&*store, &spec.name).await? {
            Some((definition, _)) => definition,
            None => {
                let definition = Definition::of_file(spec);
                definition
                    .create(&*store, &spec.name, &DeliveryProgress::after_queue(relayed))
                    .await?;
                definition
            }
        };
        let progress = super::definition::load_progress(&*store, definition.id).await?;
        let (name, queued_through) = (spec.name.clone(), Some(progress.queued_through));
        Ok(Self { store, name, id: definition.id, log, queued_through })
    }

    /// What is no fact at all is parked.
    pub async fn adopt(&self, bodies: Vec<Bytes>) -> Result<()> {
        let (mut items, mut letters, positions) = (Vec::new(), Vec::new(), Positions::default());
        // A queue may also hold roll calls, which have no body.
        for body in bodies.into_iter().filter(|body| !body.is_empty()) {
            let fact = match ReadyFact::parse(&body) {
                Ok(fact) => fact,
                Err(error) => {
                    let parking = Parking { reason: Reason::Invalid, error, attempts: 1 };
                    letters.push(parking.letter(&self.name, self.id, body));
                    continue;
                }
            };
            let seq = fact.header.seq;
            match self.queued_through.filter(|_| fact.header.log == self.log && seq > 0) {
                // The log has it.
                Some(through) if seq > through => {}
                Some(_) => items.push(Content::Fact(fact).to_item(ListKind::Kept.of(self.id), seq)),
                None => items.push(
                    Content::Fact(fact).to_item(ListKind::Again.of(self.id), positions.next()),
                ),
            }
        }
        if !letters.is_empty() {
            self.store.add_letters(letters).await?;
        }
        self.store.add_items(items, Admission::IfRoom).await
    }
}

#[async_trait]
impl Keeper for Adoption {
    async fn keep(&self, bodies: Vec<Bytes>) -> Result<(), TaskError> {
        Ok(self.adopt(bodies).await?)
    }
}
