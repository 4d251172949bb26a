//! What both back ends promise to the planes, tested in this process.

mod broker;
mod follower;
mod log;
mod search;

pub use log::append;
use throughline::event::{Arrival, Catalog, Draft, EventLimits};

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
