//! What can go wrong with a continuous backup, classified by what happens next.

use crate::{runtime::outage::OpenError, storage::StoreError};

#[derive(Clone, Debug, thiserror::Error)]
pub enum BucketError {
    /// Waiting may help.
    #[error("{0}")]
    Unreachable(String),
    /// The bucket does not exist, or refuses the credentials.
    #[error("{0}")]
    Refused(String),
    #[error("the backup's object {object} {fault}")]
    Damaged { object: String, fault: String },
    /// The node must end, and leave the backup as it is.
    #[error("{0}")]
    NotOurs(String),
    /// The next commit exists already. Reading it shows who has written it.
    #[error("another commit to the backup came first")]
    Conflict,
    #[error(transparent)]
    Store(#[from] StoreError),
}

pub type Result<T, E = BucketError> = std::result::Result<T, E>;

impl BucketError {
    pub(super) fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged { .. })
    }
}

/// Compression works in memory, so this is a defect or a lack of memory.
impl From<std::io::Error> for BucketError {
    fn from(error: std::io::Error) -> Self {
        Self::Unreachable(format!("the backup cannot be compressed: {error}"))
    }
}

impl From<tokio::task::JoinError> for BucketError {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::Unreachable(format!("a part of the backup's task has ended: {error}"))
    }
}

impl From<BucketError> for OpenError {
    fn from(error: BucketError) -> Self {
        match error {
            BucketError::NotOurs(cause) => Self::Refused(cause),
            BucketError::Store(StoreError::Damaged(_) | StoreError::Denied(_)) => {
                Self::Refused(error.to_string())
            }
            _ => Self::Unreachable(error.to_string()),
        }
    }
}
