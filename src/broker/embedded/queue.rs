//! The in-memory state that a queue's publishers and its consumer share.

use std::{
    collections::{HashSet, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicI64, AtomicU64, Ordering::Relaxed},
    },
};

use tokio::sync::{Mutex, Notify};

use crate::broker::{Confirmation, NewWork};

/// Senders' events that wait in memory for the consumer: see `handover.rs`.
pub(super) struct Handover {
    /// The queue's newest row when this arrived. It is delivered after that row, and before the next.
    pub after_row: u64,
    pub work: NewWork,
    pub confirmation: Arc<Confirmation>,
}

#[derive(Default)]
pub(super) struct QueueState {
    /// A queue has one consumer at a time.
    pub consuming: Arc<Mutex<()>>,
    /// No row with a higher id has joined the queue.
    pub newest_row: AtomicU64,
    /// The requests' memory permits bound their size.
    pub handovers: parking_lot::Mutex<VecDeque<Handover>>,
    /// The rows on or beside a damaged page, which cannot be read or deleted, and are skipped.
    pub stuck_rows: parking_lot::Mutex<HashSet<u64>>,
    pub has_news: Notify,
    /// Counts the consumers' acks, which show a waiting sender that the queue moves.
    pub acks: AtomicU64,
    /// The count of acks when senders were last refused because it stood still.
    pub stalled_at_ack: parking_lot::Mutex<Option<u64>>,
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
