//! A queue's newest rows, so that a consumer that keeps up need not read them back.

use std::collections::VecDeque;

use super::Queued;

const MOST_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Recent {
    /// Every ready row with a higher id is here. `None` if that is known of no id.
    complete_after: Option<i64>,
    rows: VecDeque<(i64, Queued)>,
    bytes: usize,
}

impl Recent {
    /// Takes committed rows, in the order of their ids.
    pub fn push(&mut self, id: i64, row: Queued) {
        self.complete_after.get_or_insert(id - 1);
        self.bytes += row.size();
        self.rows.push_back((id, row));
        while self.bytes > MOST_BYTES
            && let Some((id, oldest)) = self.rows.pop_front()
        {
            self.bytes -= oldest.size();
            self.complete_after = Some(id);
        }
    }

    /// The rows after `cursor`, unless some of those are only in the database.
    pub fn take_after(&mut self, cursor: i64) -> Option<VecDeque<(i64, Queued)>> {
        let known = self.complete_after.filter(|known| *known <= cursor)?;
        let mut rows = std::mem::take(&mut self.rows);
        (self.bytes, self.complete_after) = (0, Some(rows.back().map_or(known, |(id, _)| *id)));
        rows.retain(|(id, _)| *id > cursor);
        Some(rows)
    }
}
