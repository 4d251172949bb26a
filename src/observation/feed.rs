//! The feed's frames and cursors, which the history shares.

use std::{ops::RangeInclusive, time::Duration};

use bytestring::ByteString;
use serde::Serialize;
use utoipa::ToSchema;

use super::{Observation, params::Position};
use crate::{
    event::{Seq, json},
    storage::{Result, state},
};

/// Just after an election, a store can be a moment behind what a client has seen.
pub(super) const HEAD_TIMEOUT: Duration = Duration::from_secs(1);

/// An entry's frame is its JSON between this prefix and suffix.
pub(super) const ENTRY_PREFIX: &str = r#"{"type":"event","data":"#;
pub(super) const ENTRY_SUFFIX: &str = "}";

/// A frame other than an entry.
pub(super) struct Frame {
    pub text: ByteString,
    /// The cursor to resume with after this frame.
    pub cursor: Option<Seq>,
}

pub(super) fn frame_text(kind: &str, data: &impl Serialize) -> ByteString {
    format!(r#"{{"type":"{kind}","data":{}}}"#, json::to_string(data)).into()
}

/// Entries that a reader will not get.
#[derive(Clone, Copy, Serialize, ToSchema)]
pub(super) struct Gap {
    #[schema(value_type = u64)]
    pub from: Seq,
    #[schema(value_type = u64)]
    pub to: Seq,
    pub reason: GapReason,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum GapReason {
    Trimmed,
    Damaged,
    UnknownCursor,
}

impl Gap {
    pub fn trimmed(after: Seq, through: Seq) -> Self {
        Self { from: after + 1, to: through, reason: GapReason::Trimmed }
    }

    pub fn damaged(range: RangeInclusive<Seq>) -> Self {
        Self { from: *range.start(), to: *range.end(), reason: GapReason::Damaged }
    }

    /// The reader is moved from its cursor to just before the oldest entry.
    pub fn unknown_cursor(cursor: Seq, trimmed: Seq) -> Self {
        Self { from: cursor, to: trimmed, reason: GapReason::UnknownCursor }
    }

    pub fn frame(&self) -> Frame {
        Frame { text: frame_text("gap", self), cursor: Some(self.to) }
    }
}

impl Observation {
    pub(super) async fn trimmed(&self) -> Result<Seq> {
        state::trimmed_through(&*self.store).await
    }

    /// The position's cursor, if it is from another log or past the head of this one.
    pub(super) async fn unknown_cursor(&self, position: Position) -> Result<Option<Seq>> {
        let Some(after) = position.after else { return Ok(None) };
        if position.log.is_some_and(|log| log != self.tail.log()) {
            return Ok(Some(after));
        }
        if after <= self.tail.head() || after <= self.tail.fresh_head().await? {
            return Ok(None);
        }
        let reached = tokio::time::timeout(HEAD_TIMEOUT, self.tail.wait_past(after - 1)).await;
        Ok(reached.err().map(|_| after))
    }
}
