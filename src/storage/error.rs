//! Store errors, classified by whether a retry can help.

use crate::runtime::outage::TaskError;

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    /// Try again later. A write may or may not have happened.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    /// Data that was read, directly or as part of a write, is not what Throughline wrote.
    #[error("the store holds damaged data: {0}")]
    Damaged(String),
    /// The store is reachable, but refuses the operation until an operator fixes the cause.
    #[error("the store refuses: {0}")]
    Denied(String),
    /// Entries that readers have seen are gone, and appending would reuse their seqs.
    #[error("the log has lost data: {0}. {RESTORE}")]
    Lost(String),
}

const RESTORE: &str = "To keep what is left, run `throughline export`. Then import that, or an \
    earlier one, into an empty MONGO_DB_NAME or DATA_DIR, or restore a backup. To start a new log \
    instead, name an empty MONGO_DB_NAME and vhost, or an empty DATA_DIR";

impl StoreError {
    /// The message plus recovery advice, for an error that stops the node or one of its tasks.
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
