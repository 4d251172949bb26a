//! The log, and what is kept beside it.
//!
//! The traits hold the few operations that each store must provide. Everything that gives them
//! meaning (numbering, duplicates, search, totals, retention) is written once, on top of them.

mod appender;
mod dead_letter;
pub mod index;
pub mod mongodb;
mod page;
mod retention;
pub mod sqlite;
pub mod state;
mod tail;
mod traits;

pub use appender::{Appender, Batch, Outcome, RecordWrite};
pub use dead_letter::{DeadLetter, LetterQuery};
pub use page::{Order, PageLimit};
pub use retention::{Retention, RetentionPolicy};
pub use tail::{Stretch, Tail};
pub use traits::{
    AuditLine, AuditStore, Clash, DeadLetterStore, IndexStore, Inserted, LeaseStore, LogStore,
    RecordStore, Select, StateStore, StateValue, Store,
};

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    /// Try again later. A write may or may not have happened.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    /// The store holds something that Throughline did not write.
    #[error("the store holds damaged data: {0}")]
    Damaged(String),
}

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}
