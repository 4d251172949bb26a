//! Decides when the uploader reads the store. A write count is `None` on a shared store, where this
//! node cannot tell whether anything has been written.

use std::time::Duration;

use tokio::time::Instant;

use super::{changes::Scope, format::Stamp};

const CURSOR_INTERVAL: Duration = Duration::from_secs(5);
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(60);
/// A restore reads every commit since the checkpoint, so this many make the next checkpoint due.
const MAX_COMMITS: u64 = 500;
/// Snapshots take about one part in this many of the time, as far as `MAX_CHECKPOINT_INTERVAL` allows.
const SNAPSHOT_TIME_FACTOR: u32 = 30;
const MAX_CHECKPOINT_INTERVAL: Duration = Duration::from_mins(4);
const LISTING_INTERVAL: Duration = Duration::from_hours(1);

#[derive(Default)]
pub(super) struct Schedule {
    /// Whether any commit has added something since the last checkpoint.
    pub has_additions: bool,
    pub snapshot_duration: Duration,
    snapshot: Option<Reading>,
    cursors: Option<Reading>,
    commit: Option<Reading>,
    listed_at: Option<Instant>,
}

/// When the store was last read for some purpose.
#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    write_count: Option<u64>,
}

impl Reading {
    fn now(write_count: Option<u64>) -> Option<Self> {
        Some(Self { at: Instant::now(), write_count })
    }

    /// Whether `pause` is over and the store may have changed.
    fn is_due(last: Option<Self>, pause: Duration, write_count: Option<u64>) -> bool {
        last.is_none_or(|last| {
            last.at.elapsed() >= pause && (write_count.is_none() || write_count != last.write_count)
        })
    }
}

impl Schedule {
    pub fn is_commit_due(&self, write_count: Option<u64>) -> bool {
        Reading::is_due(self.commit, Duration::ZERO, write_count)
            || Reading::is_due(self.cursors, CURSOR_INTERVAL, write_count)
    }

    /// Takes note that a commit begins, and returns what it should look at.
    pub fn next_scope(&mut self, write_count: Option<u64>) -> Scope {
        self.commit = Reading::now(write_count);
        if !Reading::is_due(self.cursors, CURSOR_INTERVAL, write_count) {
            return Scope::WithoutCursors;
        }
        self.cursors = self.commit;
        Scope::WithCursors
    }

    pub fn want_cursors(&mut self) {
        self.cursors = None;
    }

    pub fn is_journal_long(&self, tip: &Stamp) -> bool {
        tip.number - tip.checkpoint.unwrap_or(0) >= MAX_COMMITS
    }

    pub fn is_checkpoint_due(&self, tip: &Stamp, write_count: Option<u64>) -> bool {
        let min_pause =
            (self.snapshot_duration * SNAPSHOT_TIME_FACTOR).min(MAX_CHECKPOINT_INTERVAL);
        (self.is_journal_long(tip)
            && Reading::is_due(self.snapshot, min_pause.max(CURSOR_INTERVAL), None))
            || Reading::is_due(self.snapshot, min_pause.max(CHECKPOINT_INTERVAL), write_count)
    }

    /// A snapshot that has met damage will most likely meet it again, so the next is not hurried.
    pub fn is_retry_due(&self, is_erasure_waiting: bool) -> bool {
        let pause = if is_erasure_waiting { CURSOR_INTERVAL } else { MAX_CHECKPOINT_INTERVAL };
        Reading::is_due(self.snapshot, pause, None)
    }

    pub fn note_snapshot_start(&mut self, write_count: Option<u64>) {
        self.snapshot = Reading::now(write_count);
    }

    pub fn is_listing_due(&self) -> bool {
        self.listed_at.is_none_or(|at| at.elapsed() >= LISTING_INTERVAL)
    }

    pub fn note_listing(&mut self) {
        self.listed_at = Some(Instant::now());
    }
}
