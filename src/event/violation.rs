//! The errors reported to the sender of a rejected event.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::excerpt;
use super::json::{CompactError, SyntaxError};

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
    /// The value may be valid, but it exceeds a limit.
    pub is_too_large: bool,
}

impl Refusal {
    /// Keeps the response to a small event small, however many violations it has.
    pub const MAX_VIOLATIONS: usize = 10;

    pub fn invalid(pointer: &str, detail: impl Into<String>) -> Self {
        vec![Violation::new(pointer, detail)].into()
    }

    pub fn too_large(detail: String) -> Self {
        Self { is_too_large: true, ..Self::invalid("", detail) }
    }
}

impl From<Vec<Violation>> for Refusal {
    fn from(mut violations: Vec<Violation>) -> Self {
        violations.truncate(Self::MAX_VIOLATIONS);
        Self { violations, is_too_large: false }
    }
}

impl From<CompactError> for Refusal {
    fn from(error: CompactError) -> Self {
        match error {
            CompactError::TooDeep(_) => Self::too_large(format!("{error} (limits.depth)")),
            CompactError::LoneSurrogate(_) => Self::invalid("", error.to_string()),
        }
    }
}

impl From<SyntaxError> for Refusal {
    fn from(error: SyntaxError) -> Self {
        Self::invalid("", format!("cannot be read: {error}"))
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
