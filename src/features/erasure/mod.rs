//! Erasure: takes the content out of the entries that match a filter, and out of every copy of them.
//!
//! `job.rs` is what the store has of one. `run.rs` carries it out, in steps that can all be repeated.

mod copies;
mod holdup;
mod job;
mod memory;
mod names;
mod queues;
mod routes;
mod run;
mod status;
mod target;

use std::sync::Arc;

use tokio::sync::Notify;

use crate::{
    broker::Broker,
    config::RetryPolicy,
    event::{Catalog, Classifier},
    storage::{
        Result, StateStore, Store,
        log::{Appender, Tail, index::Index},
    },
};
pub use job::STATE_PREFIXES;
pub use memory::NodeMemory;
pub use status::Pending;

pub struct Erasures {
    pub store: Arc<dyn Store>,
    pub tail: Arc<Tail>,
    pub index: Arc<Index>,
    pub appender: Arc<Appender>,
    pub broker: Arc<dyn Broker>,
    pub work_retry: RetryPolicy,
    /// The queues of `log` and `audit` subscribers, each with how it retries.
    pub subscriber_queues: Vec<(String, RetryPolicy)>,
    pub catalog: Arc<Catalog>,
    pub classifier: Arc<Classifier>,
    pub memory: Arc<NodeMemory>,
    pub has_news: Notify,
}

impl Erasures {
    /// Whether any has been asked for, and is not done.
    pub async fn are_running(store: &dyn StateStore) -> Result<bool> {
        Ok(!job::Job::running(store).await?.is_empty())
    }
}
