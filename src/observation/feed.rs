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

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum GapReason {
    Trimmed,
    Damaged,
    UnknownCursor,
    Restored,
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

    /// The reader is moved back from its cursor, to the last seq that its log shares with this one.
    pub fn restored(cursor: Seq, shared: Seq) -> Self {
        Self { from: cursor, to: shared, reason: GapReason::Restored }
    }

    pub fn frame(&self) -> Frame {
        Frame { text: frame_text("gap", self), cursor: Some(self.to) }
    }
}

impl Observation {
    pub(super) async fn trimmed(&self) -> Result<Seq> {
        state::trimmed_through(&*self.store).await
    }

    /// Returns the gap for a position that is not in this log: the position is from another log,
    /// from a part of an ancestor that this log lacks, or past the head.
    pub(super) async fn gap_at(&self, position: Position) -> Result<Option<Gap>> {
        let Some(after) = position.after else { return Ok(None) };
        match self.tail.lineage().shared_with(position.log.unwrap_or(self.tail.log())) {
            Some(shared) if after > shared => Ok(Some(Gap::restored(after, shared))),
            Some(_) if self.has_reached(after).await? => Ok(None),
            _ => Ok(Some(Gap::unknown_cursor(after, self.trimmed().await?))),
        }
    }

    async fn has_reached(&self, seq: Seq) -> Result<bool> {
        Ok(seq <= self.tail.head()
            || seq <= self.tail.fresh_head().await?
            || tokio::time::timeout(HEAD_TIMEOUT, self.tail.wait_past(seq - 1)).await.is_ok())
    }
}
