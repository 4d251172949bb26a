//! Keys: who may call, and which part of the log is theirs.

mod access;
mod bucket;
mod key;
mod ring;
mod routes;
mod stored;

pub use access::Access;
pub use key::Key;
pub use ring::Keyring;
pub use stored::{PREFIX as STATE_PREFIX, StoredKey};
