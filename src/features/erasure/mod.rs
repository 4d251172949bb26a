//! An erasure removes the content of the entries that match a filter, and every copy of that
//! content.
//!
//! `job.rs` defines an erasure's stored state. `run.rs` carries the erasure out, in steps that are
//! all safe to repeat after a crash.

mod backup;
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
pub use backup::{StoreCopy, announced_seqs, resume_after_restore};
pub use job::{DONE_PREFIX, RUNNING_PREFIX, STATE_PREFIXES};
pub use memory::NodeMemory;
pub use status::Pending;

pub struct Erasures {
    pub store: Arc<dyn Store>,
    pub tail: Arc<Tail>,
    pub index: Arc<Index>,
    pub appender: Arc<Appender>,
    pub broker: Arc<dyn Broker>,
    pub work_retry: RetryPolicy,
    /// The queues of the `log` and `audit` subscribers, each with its retry policy.
    pub subscriber_queues: Vec<(String, RetryPolicy)>,
    pub catalog: Arc<Catalog>,
    pub classifier: Arc<Classifier>,
    pub memory: Arc<NodeMemory>,
    pub backup: Option<Arc<dyn StoreCopy>>,
    /// A new erasure request signals this, so that the erasure task need not wait for its next
    /// poll.
    pub has_news: Notify,
}

impl Erasures {
    /// Returns whether any erasure has been requested and is not yet done.
    pub async fn are_running(store: &dyn StateStore) -> Result<bool> {
        Ok(!job::Job::running(store).await?.is_empty())
    }
}
