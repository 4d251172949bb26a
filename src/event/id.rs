//! Senders' own ids, and the UUIDs that the log knows them by.

use std::borrow::Cow;

use uuid::Uuid;

use super::json::JsonRef;

/// Part of the contract with senders: if this changes, retried events are stored as new ones.
const NAMESPACE: Uuid = uuid::uuid!("c2b7e0a4-51f8-4d36-9a1e-7d40f6c8b593");
const MAX_BYTES: usize = 256;

/// Completes the sentence "An id must be…".
pub(super) fn expected() -> String {
    format!("a string or an integer of 1 to {MAX_BYTES} bytes")
}

/// An id as text, if it is valid. `17` and `"17"` are the same id.
pub fn text(id: JsonRef<'_>) -> Option<Cow<'_, str>> {
    let is_integer = || id.get().bytes().all(|byte| byte == b'-' || byte.is_ascii_digit());
    let text = id.as_str().or_else(|| is_integer().then(|| id.get().into()))?;
    (1..=MAX_BYTES).contains(&text.len()).then_some(text)
}

/// The UUID of an id that is unique within its source.
pub fn within_source(source: &str, id: &str) -> Uuid {
    Uuid::new_v5(&NAMESPACE, format!("{}:{source}{id}", source.len()).as_bytes())
}
