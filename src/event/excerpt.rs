//! Shortens users' text for a message.

use std::borrow::Cow;

/// Truncates text for use in a message, adding an ellipsis if anything was cut.
pub fn excerpt(text: &str, max_bytes: usize) -> Cow<'_, str> {
    if text.len() > max_bytes {
        format!("{}…", &text[..text.floor_char_boundary(max_bytes)]).into()
    } else {
        text.into()
    }
}
