//! Records: values whose every change is an entry in the log. That entry is both the value and its
//! fact, so a write needs no broker.

mod deletions;
mod list;
mod preconditions;
mod request;
mod routes;
mod unanswered;
mod write;

use std::sync::Arc;

use crate::{
    event::Catalog,
    http::RequestBudget,
    runtime::metrics::Metrics,
    storage::{Store, log::Tail},
};
pub use deletions::Deletions;
pub use write::RecordWriter;

pub struct Records {
    pub store: Arc<dyn Store>,
    pub tail: Arc<Tail>,
    pub writer: Arc<RecordWriter>,
    pub catalog: Arc<Catalog>,
    pub budget: Arc<RequestBudget>,
    pub metrics: Arc<Metrics>,
}
