//! How SQLite fails, by whether trying again can help.

use rusqlite::ErrorCode;

#[derive(Clone, Debug, thiserror::Error)]
pub enum DatabaseError {
    /// Trying again may help.
    #[error("SQLite: {0}")]
    Unavailable(String),
    /// What is in the file is not what was written to it.
    #[error("SQLite: {0}")]
    Damaged(String),
    /// The file's permissions or its schema have been changed externally.
    #[error("SQLite: {0}")]
    Denied(String),
}

impl From<rusqlite::Error> for DatabaseError {
    fn from(error: rusqlite::Error) -> Self {
        use ErrorCode::*;
        let kind = match error.sqlite_error_code() {
            _ if is_damage(&error) => Self::Damaged,
            Some(ReadOnly | PermissionDenied | Unknown) => Self::Denied,
            _ => Self::Unavailable,
        };
        kind(error.to_string())
    }
}

pub fn is_damage(error: &rusqlite::Error) -> bool {
    use rusqlite::Error::*;
    matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
        || matches!(
            error,
            FromSqlConversionFailure(..)
                | InvalidColumnType(..)
                | IntegralValueOutOfRange(..)
                | Utf8Error(..)
        )
}

/// The error for a value that SQLite read successfully, but that is not what was written.
pub fn damaged(error: impl std::error::Error + Send + Sync + 'static) -> rusqlite::Error {
    rusqlite::types::FromSqlError::Other(Box::new(error)).into()
}

/// The error for a value that could not be encoded or compressed, as for lack of memory.
pub fn not_encoded(error: impl std::error::Error + Send + Sync + 'static) -> rusqlite::Error {
    rusqlite::Error::ToSqlConversionFailure(error.into())
}

pub(super) fn closed<E>(_: E) -> DatabaseError {
    DatabaseError::Unavailable("the database is closed".into())
}
