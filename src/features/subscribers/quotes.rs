//! Text that may quote a fact: what a worker or a receiver says, and the error messages that formats 1
//! and 2 stored. An erasure cuts these quotes out.

const MAX_QUOTE_BYTES: usize = 1024;

/// In format 2, this text in an error is followed by values from a fact. The error does not say
/// which fact, so an erasure cuts the values from every such error.
pub(super) const QUOTING_ERROR: &str = "its body expression failed: ";
/// These prefixes are followed by a quote in the stored last error of a subscriber's queue. In
/// format 1, webhooks had queues too.
pub(super) const QUOTING_QUEUE_ERRORS: [&str; 3] =
    [QUOTING_ERROR, "panicked: ", "it is not a fact: "];

/// Returns the error without its quote of a fact, or `None` if the error quotes no fact.
pub fn without_quote(error: &str) -> Option<String> {
    let (before, _) = error.split_once(QUOTING_ERROR)?;
    Some(format!("{before}its body expression failed"))
}

/// Returns the part of a worker's or a receiver's text that is kept, unless the text is empty.
pub(super) fn short_quote(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text[..text.floor_char_boundary(MAX_QUOTE_BYTES)].into())
}
