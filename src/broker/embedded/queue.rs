//! The in-memory state that a queue's publishers and its consumer share.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
};

use tokio::sync::{Mutex, Notify};

use super::recent::RecentRows;

#[derive(Default)]
pub(super) struct QueueState {
    /// A queue has one consumer at a time.
    pub consuming: Arc<Mutex<()>>,
    pub recent: parking_lot::Mutex<RecentRows>,
    /// The rows on or beside a damaged page, which cannot be read or deleted, and are skipped.
    pub stuck_rows: parking_lot::Mutex<HashSet<u64>>,
    pub rows_added: Notify,
    pub delivered: Notify,
    /// The total size of the bodies in the queue's rows, including rows that are being written.
    bytes: AtomicI64,
}

impl QueueState {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed).max(0).unsigned_abs()
    }

    pub fn add_bytes(&self, bytes: usize) {
        self.bytes.fetch_add(bytes as i64, Relaxed);
    }

    pub fn subtract_bytes(&self, bytes: usize) {
        self.bytes.fetch_sub(bytes as i64, Relaxed);
    }
}
