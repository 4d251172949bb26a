//! The audit: each fact is kept once, under its seq, past the log's retention.

mod handler;
mod retention;
mod routes;

use std::sync::Arc;

use uuid::Uuid;

use crate::storage::Store;
pub use retention::AuditRetention;

pub struct Audit {
    pub store: Arc<dyn Store>,
    pub log: Uuid,
}
