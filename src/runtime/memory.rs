//! The node's memory budget, which does not grow with the number of streams or of readers.
//!
//! The budget has a pool for each kind of use, so that one kind cannot starve another. Each stream or
//! subscriber draws on a pool through a [`Share`]. Requests that are arriving have pools whose sizes
//! are settings: see `http/request_budget.rs`.

use std::{
    num::NonZero,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use tokio::sync::{Notify, Semaphore};

const MIB: usize = 1 << 20;
const MIN_FILE_READS: usize = 8;

pub struct MemoryBudget {
    streams: usize,
    tails: Arc<Pool>,
    unsaved_index: Arc<Pool>,
    recent_ids: Arc<Pool>,
    id_filters: Arc<Pool>,
    facts: Arc<Pool>,
    file_reads: Arc<Semaphore>,
}

impl MemoryBudget {
    /// The memory for answers and feed pages that wait for their readers.
    pub const ANSWERS: usize = 32 * MIB;

    pub fn for_streams(streams: usize) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            streams,
            tails: Pool::new(16 * MIB),
            unsaved_index: Pool::new(16 * MIB),
            recent_ids: Pool::new(16 * MIB),
            id_filters: Pool::new(64 * MIB),
            facts: Pool::new(64 * MIB),
            file_reads: Arc::new(Semaphore::new((2 * cores).max(MIN_FILE_READS))),
        }
    }

    /// For a stream's newest entries. They are counted by their size as JSON, and take about three
    /// times that.
    pub fn tail(&self) -> CacheShare {
        self.cache_share(&self.tails, 6 * MIB)
    }

    /// For the segments of a stream's search index that are not stored yet.
    pub fn unsaved_index(&self) -> CacheShare {
        self.cache_share(&self.unsaved_index, 8 * MIB)
    }

    /// For the newest ids of an embedded stream.
    pub fn recent_ids(&self) -> CacheShare {
        self.cache_share(&self.recent_ids, 8 * MIB)
    }

    /// For the Bloom filters over the older ids of an embedded stream.
    pub fn id_filters(&self) -> CacheShare {
        self.cache_share(&self.id_filters, 60 * MIB)
    }

    /// The size of the page cache of an embedded stream's writer. SQLite manages that cache, so the
    /// streams get equal parts.
    pub fn page_cache_bytes(&self) -> usize {
        (16 * MIB / self.streams).min(8 * MIB)
    }

    /// The compressed size at which a stream's backup uploads its buffered entries as a file. The
    /// streams get equal parts.
    pub fn backup_file_bytes(&self) -> usize {
        (32 * MIB / self.streams).min(8 * MIB)
    }

    /// Bounds the reads of all embedded streams together. Each read takes a thread, and each thread
    /// keeps megabytes of its own.
    pub fn file_reads(&self) -> Arc<Semaphore> {
        self.file_reads.clone()
    }

    /// For the facts that one subscriber has in flight, or in answers to its workers.
    pub fn facts(&self) -> Arc<Share> {
        Share::of(&self.facts)
    }

    fn cache_share(&self, pool: &Arc<Pool>, max: usize) -> CacheShare {
        CacheShare { share: Share::of(pool), guaranteed: (pool.size / self.streams).min(max), max }
    }
}

impl Default for MemoryBudget {
    fn default() -> Self {
        Self::for_streams(1)
    }
}

struct Pool {
    size: usize,
    used: AtomicUsize,
    freed: Notify,
}

impl Pool {
    fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, used: AtomicUsize::new(0), freed: Notify::new() })
    }
}

/// The part of a pool that one user holds.
pub struct Share {
    pool: Arc<Pool>,
    held: AtomicUsize,
}

/// How full a pool may be after a reservation. The less a reservation matters, the sooner it is
/// refused, which leaves the rest of the pool to the reservations that matter more.
#[derive(Clone, Copy)]
pub enum Ceiling {
    Half = 2,
    ThreeQuarters = 3,
    Full = 4,
}

/// Dropping a reservation gives its bytes back.
pub struct Reservation {
    share: Arc<Share>,
    bytes: usize,
}

impl Share {
    fn of(pool: &Arc<Pool>) -> Arc<Self> {
        Arc::new(Self { pool: pool.clone(), held: AtomicUsize::new(0) })
    }

    pub fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    pub fn try_reserve(self: &Arc<Self>, bytes: usize, ceiling: Ceiling) -> Option<Reservation> {
        let limit = self.pool.size / 4 * ceiling as usize;
        let add = |used: usize| Some(used + bytes).filter(|used| *used <= limit);
        self.pool.used.try_update(Relaxed, Relaxed, add).ok()?;
        self.held.fetch_add(bytes, Relaxed);
        Some(Reservation { share: self.clone(), bytes })
    }

    /// Waits for room. `ceiling` is asked again whenever memory is given back to the pool.
    pub async fn reserve(
        self: &Arc<Self>,
        bytes: usize,
        ceiling: impl Fn() -> Ceiling,
    ) -> Reservation {
        loop {
            let freed = self.pool.freed.notified();
            if let Some(reservation) = self.try_reserve(bytes, ceiling()) {
                return reservation;
            }
            freed.await;
        }
    }
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.share.held.fetch_sub(self.bytes, Relaxed);
        self.share.pool.used.fetch_sub(self.bytes, Relaxed);
        self.share.pool.freed.notify_waiters();
    }
}

/// The share of a cache, which shrinks instead of waiting for room.
///
/// Every stream is guaranteed an equal part of the pool, and may also use what the others leave
/// free. When they come to need that again, the pool is overdrawn until the cache next shrinks.
pub struct CacheShare {
    share: Arc<Share>,
    guaranteed: usize,
    max: usize,
}

impl CacheShare {
    /// How many bytes the cache may hold now.
    pub fn limit(&self) -> usize {
        let pool = &self.share.pool;
        let available = (self.share.held() + pool.size).saturating_sub(pool.used.load(Relaxed));
        available.clamp(self.guaranteed, self.max)
    }

    /// Records how many bytes the cache holds.
    pub fn set_held(&self, bytes: usize) {
        let before = self.share.held.swap(bytes, Relaxed);
        self.share.pool.used.fetch_add(bytes.wrapping_sub(before), Relaxed);
    }
}

impl Drop for CacheShare {
    fn drop(&mut self) {
        self.set_held(0);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_cache_uses_what_others_leave_free_and_shrinks_when_they_need_it() {
        let budget = MemoryBudget::for_streams(16);
        let tails: Vec<_> = (0..16).map(|_| budget.tail()).collect();
        let fill = |tail: &CacheShare| tail.set_held(tail.limit());
        fill(&tails[0]);
        assert_eq!(tails[0].limit(), 6 * MIB);
        tails.iter().chain(&tails).for_each(fill);
        assert!(tails.iter().all(|tail| tail.limit() >= MIB));
        assert_eq!(budget.tails.used.load(Relaxed), 16 * MIB);
        drop(tails);
        assert_eq!(budget.tails.used.load(Relaxed), 0);
    }

    #[test]
    fn reservations_under_a_low_ceiling_leave_room_for_the_others() {
        let budget = MemoryBudget::default();
        let (greedy, other) = (budget.facts(), budget.facts());
        let taken: Vec<_> = std::iter::from_fn(|| greedy.try_reserve(MIB, Ceiling::Half)).collect();
        assert_eq!(greedy.held(), 32 * MIB);
        assert!(other.try_reserve(32 * MIB, Ceiling::Full).is_some());
        let mut waiting = Box::pin(other.reserve(MIB, || Ceiling::Half));
        assert!((&mut waiting).now_or_never().is_none());
        drop(taken);
        assert!(waiting.now_or_never().is_some());
    }
}
