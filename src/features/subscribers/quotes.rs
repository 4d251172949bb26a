//! Errors of formats 1 and 2 could quote a fact, and an erasure cuts those quotes out.

/// In format 2, an error that has this goes on to quote values of a fact, and does not say of which.
pub(super) const QUOTING_ERROR: &str = "its body expression failed: ";
/// The same for the last error of a subscriber's queue, which in format 1 a webhook had too.
pub(super) const QUOTING_QUEUE_ERRORS: [&str; 3] =
    [QUOTING_ERROR, "panicked: ", "it is not a fact: "];

/// The error up to where it quotes a fact. `None` if it does not.
pub fn without_quote(error: &str) -> Option<String> {
    let (before, _) = error.split_once(QUOTING_ERROR)?;
    Some(format!("{before}its body expression failed"))
}
