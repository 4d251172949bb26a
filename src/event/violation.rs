//! What a sender is told about an event that is not taken.

use std::{borrow::Cow, fmt};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::json::{Syntax, Unfit};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Violation {
    /// A JSON Pointer to the member at fault; empty for the whole value.
    pub pointer: String,
    pub detail: String,
}

impl Violation {
    pub fn new(pointer: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { pointer: pointer.into(), detail: detail.into() }
    }

    pub fn size(&self) -> usize {
        self.pointer.len() + self.detail.len()
    }

    /// A violation at the top-level member `name`, which may be any text.
    pub fn at_member(name: &str, detail: impl Into<String>) -> Self {
        let name = excerpt(name, 200).replace('~', "~0").replace('/', "~1");
        Self::new(format!("/{name}"), detail)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub violations: Vec<Violation>,
    /// The value may be right, but is past one of the limits.
    pub past_limit: bool,
}

impl Refusal {
    /// Keeps the answer to a small event small, however much is wrong with it.
    pub const MOST_VIOLATIONS: usize = 10;

    pub fn invalid(pointer: &str, detail: impl Into<String>) -> Self {
        vec![Violation::new(pointer, detail)].into()
    }

    pub fn past_limit(detail: String) -> Self {
        Self { past_limit: true, ..Self::invalid("", detail) }
    }
}

impl From<Vec<Violation>> for Refusal {
    fn from(mut violations: Vec<Violation>) -> Self {
        violations.truncate(Self::MOST_VIOLATIONS);
        Self { violations, past_limit: false }
    }
}

impl From<Unfit> for Refusal {
    fn from(unfit: Unfit) -> Self {
        match unfit {
            Unfit::TooDeep(_) => Self::past_limit(format!("{unfit} (limits.depth)")),
            Unfit::LoneSurrogate(_) => Self::invalid("", unfit.to_string()),
        }
    }
}

impl From<Syntax> for Refusal {
    fn from(fault: Syntax) -> Self {
        Self::invalid("", format!("cannot be read: {fault}"))
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Violation { pointer, detail }) in self.violations.iter().enumerate() {
            let separator = if index == 0 { "" } else { "; " };
            let subject = if pointer.is_empty() { "the value" } else { pointer };
            write!(f, "{separator}{subject} {detail}")?;
        }
        Ok(())
    }
}

/// The start of a text of any length, for a message.
pub fn excerpt(text: &str, max_bytes: usize) -> Cow<'_, str> {
    match text.len() > max_bytes {
        true => format!("{}…", &text[..text.floor_char_boundary(max_bytes)]).into(),
        false => text.into(),
    }
}
