//! What both back ends promise to the planes, tested in this process.

mod broker;
mod follower;
mod log;
mod search;

pub use log::append;
use std::sync::Arc;

use async_trait::async_trait;
use throughline::{
    app::Backend,
    event::{Arrival, Catalog, Draft, Entry, EventLimits, Seq},
    storage::{
        self,
        log::retention::{Claim, Claimants, Removal, Retention, RetentionPolicy},
    },
};
use uuid::Uuid;

/// An event as the consumer would hand it to the appender.
pub fn draft(event: impl ToString) -> Draft {
    let mut catalog = Catalog::new(EventLimits { bytes: 1 << 20, depth: 64 });
    catalog.types.declare("*", Default::default()).unwrap();
    let (text, arrival) = (event.to_string(), Arrival::now(None));
    let json = catalog.compact(serde_json::from_str(&text).unwrap()).unwrap();
    let submission = catalog.validate(json.view(), &arrival.sender).unwrap();
    let id = submission.id.unwrap();
    submission.into_draft(id, &arrival, arrival.at)
}

/// Seeded values of a strategy, for properties whose check is asynchronous.
pub fn samples<S: proptest::strategy::Strategy>(strategy: S, count: usize) -> Vec<S::Value> {
    use proptest::{strategy::ValueTree, test_runner::TestRunner};
    let mut runner = TestRunner::deterministic();
    (0..count).map(|_| strategy.new_tree(&mut runner).unwrap().current()).collect()
}

struct NoSubscribers;

#[async_trait]
impl Claimants for NoSubscribers {
    async fn claims(&self, _: &[Entry]) -> storage::Result<Vec<Claim>> {
        Ok(Vec::new())
    }

    async fn done_through(&self, _: &[Uuid]) -> storage::Result<Vec<Seq>> {
        Ok(Vec::new())
    }
}

/// Retention for a store on which no node runs.
pub fn retention(backend: &Backend, policy: RetentionPolicy) -> Retention {
    let removal = Removal { store: backend.store.clone(), claimants: Arc::new(NoSubscribers) };
    Retention::new(Arc::new(removal), backend.tail.clone(), policy)
}
