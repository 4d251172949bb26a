//! A queue's newest rows, so that a consumer that keeps up need not read them back.

use std::collections::VecDeque;

use crate::broker::QueuedMessage;

const MAX_BYTES: usize = 1 << 20;
/// A rough size for a row's properties, so that empty bodies count too.
const ROW_OVERHEAD: usize = 256;

#[derive(Default)]
pub(super) struct RecentRows {
    /// Every row of the queue with a higher id is in `rows`. `None` until the first row is added.
    complete_after: Option<u64>,
    rows: VecDeque<QueuedMessage>,
    bytes: usize,
}

impl RecentRows {
    /// Takes committed rows, in the order of their ids.
    pub fn push(&mut self, row: QueuedMessage) {
        self.complete_after.get_or_insert(row.id - 1);
        self.bytes += ROW_OVERHEAD + row.body.len();
        self.rows.push_back(row);
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self.rows.pop_front()
        {
            self.bytes -= ROW_OVERHEAD + oldest.body.len();
            self.complete_after = Some(oldest.id);
        }
    }

    /// The rows after `cursor`, or `None` if some of them may be only in the table.
    pub fn take_after(&mut self, cursor: u64) -> Option<VecDeque<QueuedMessage>> {
        let complete_after = self.complete_after.filter(|id| *id <= cursor)?;
        let mut rows = std::mem::take(&mut self.rows);
        self.complete_after = Some(rows.back().map_or(complete_after, |last| last.id));
        self.bytes = 0;
        rows.retain(|row| row.id > cursor);
        Some(rows)
    }
}
