//! The audit: each fact is kept once, under its seq, past the log's retention.

mod handler;
mod retention;
mod routes;

use std::sync::Arc;

use crate::storage::{Store, log::Lineage};
pub use retention::AuditRetention;

pub struct Audit {
    pub store: Arc<dyn Store>,
    pub lineage: Arc<Lineage>,
}
