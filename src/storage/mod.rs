//! The log, and what is kept beside it.
//!
//! The traits hold the few operations that each store must provide. Everything that gives them
//! meaning (numbering, duplicates, search, totals, retention) is written once, on top of them.

mod appender;
mod archive_retention;
pub mod damage;
mod dead_letter;
pub mod index;
mod integrity;
pub mod mongodb;
mod page;
mod retention;
pub mod sqlite;
pub mod state;
mod tail;
mod traits;

pub use appender::{Appender, Batch, Outcome, RecordWrite};
pub use archive_retention::ArchiveRetention;
pub use dead_letter::{DeadLetter, LetterQuery};
pub use integrity::Watchdog;
pub use page::{Order, PageLimit};
pub use retention::{Retention, RetentionPolicy};
pub use tail::{Stretch, Tail};
pub use traits::{
    AuditLine, AuditStore, Clash, DeadLetterStore, IndexStore, Inserted, LeaseStore, LogStore,
    RecordStore, Select, StateStore, StateValue, Store,
};

use crate::outage::TaskError;

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    /// Try again later. A write may or may not have happened.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    /// What was read, or had to be for a write, is not what Throughline wrote.
    #[error("the store holds damaged data: {0}")]
    Damaged(String),
    /// The store answers, and will not do it until someone changes something.
    #[error("the store refuses: {0}")]
    Denied(String),
    /// Entries that readers have seen are gone, and appending would give their seqs to others.
    #[error("the log has lost data: {0}. {RESTORE}")]
    Lost(String),
}

const RESTORE: &str = "To keep what is left, run `throughline export`. Then import that, or an \
    earlier backup with --new-log-id, into an empty MONGO_DB_NAME or DATA_DIR. To start a new log \
    instead, name an empty MONGO_DB_NAME and vhost, or an empty DATA_DIR";

impl StoreError {
    /// With what to do about it, for an error that stops the node or one of its tasks.
    pub fn with_advice(&self) -> String {
        match self {
            Self::Damaged(_) => format!("{self}. {RESTORE}"),
            _ => self.to_string(),
        }
    }
}

impl From<StoreError> for TaskError {
    fn from(error: StoreError) -> Self {
        let kind = match error {
            StoreError::Unavailable(_) => Self::Outage,
            StoreError::Damaged(_) | StoreError::Denied(_) => Self::Blocked,
            StoreError::Lost(_) => Self::Fatal,
        };
        kind(error.with_advice())
    }
}

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}
