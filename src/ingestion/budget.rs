//! Bounds the memory of all requests in flight.
//!
//! A body that is still arriving holds only the bytes that have come, from one pool. A whole one
//! needs a lease, which also covers its events. Each size class has its own pool of leases, so that
//! large requests cannot keep small ones out. A request only ever waits for a larger class than it
//! holds, so no two can wait for each other.

use std::{sync::Arc, time::Duration};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    config::Limits,
    health::{Check, Health},
    http::Problem,
};

const PATIENCE: Duration = Duration::from_secs(10);
/// For how long the node is not ready after it has refused a request for lack of memory, unless
/// another gets a lease.
const REFUSAL_NOTICE: Duration = Duration::from_secs(3);

pub struct Budget {
    arriving: Arc<Semaphore>,
    /// Smallest first. The last is for requests up to the limit.
    classes: Vec<Class>,
    health: Arc<Health>,
}

/// What a body holds while it arrives.
#[derive(Default)]
pub(super) struct Arriving {
    filled: Option<OwnedSemaphorePermit>,
    /// Taken early, when the pool for arriving bodies had no room.
    lease: Option<Lease>,
}

struct Class {
    most: usize,
    pool: Arc<Semaphore>,
}

/// The right to hold a body of some size, and events of twice that.
pub(super) struct Lease {
    class: usize,
    bytes: OwnedSemaphorePermit,
}

impl Lease {
    pub fn bytes(&self) -> usize {
        self.bytes.num_permits()
    }
}

impl Budget {
    pub fn new(limits: &Limits, health: Arc<Health>) -> Self {
        let limit = limits.request_bytes.as_u64() as usize;
        let smaller = [(64 << 10, 8 << 20), (4 << 20, 24 << 20)]
            .into_iter()
            .filter(|(most, _)| *most < limit);
        // Under a low limit, the last class is the only one, and must hold many requests.
        let largest_pool = (limit * limits.large_requests).max(8 << 20);
        let sizes = smaller.chain([(limit, largest_pool)]);
        let classes =
            sizes.map(|(most, pool)| Class { most, pool: Arc::new(Semaphore::new(pool)) });
        Self {
            arriving: Arc::new(Semaphore::new(largest_pool)),
            classes: classes.collect(),
            health,
        }
    }

    pub(super) fn check_size(&self, bytes: usize) -> Result<(), Problem> {
        if bytes > self.limit() { Err(self.too_large()) } else { Ok(()) }
    }

    fn limit(&self) -> usize {
        self.classes.last().map_or(0, |class| class.most)
    }

    fn too_large(&self) -> Problem {
        Problem::too_large(format!(
            "the request, once decoded, is past the limit of {} bytes (limits.request_bytes)",
            self.limit()
        ))
    }

    /// Covers the `filled` bytes of a body that is expected to reach `expected`.
    ///
    /// Many bodies at once could each fill a part of the pool, and all wait for the rest. So when
    /// the pool is full a fast sender takes its lease early, and is sure to finish. A slow one
    /// would keep that from others for minutes, and has to wait for the pool.
    pub(super) async fn cover(
        &self,
        held: &mut Arriving,
        filled: usize,
        expected: usize,
        is_fast: bool,
    ) -> Result<(), Problem> {
        if is_fast && held.lease.as_ref().is_some_and(|lease| lease.bytes() >= filled) {
            return Ok(());
        }
        let more = filled - held.filled.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        let permit = match self.arriving.clone().try_acquire_many_owned(more as u32) {
            Ok(permit) => permit,
            Err(_) if is_fast => {
                held.lease = Some(self.lease(std::mem::take(held), expected, 1).await?);
                return Ok(());
            }
            // It has slowed down, and those in the pool may be waiting for its lease.
            Err(_) if held.lease.is_some() => return Err(self.refusal()),
            Err(_) => self.acquire(&self.arriving, more).await?,
        };
        match &mut held.filled {
            Some(filled) => filled.merge(permit),
            None => held.filled = Some(permit),
        }
        held.lease = None;
        Ok(())
    }

    /// For a body of `declared` bytes, which is likely to need `growth` times that.
    pub(super) async fn lease(
        &self,
        held: Arriving,
        declared: usize,
        growth: usize,
    ) -> Result<Lease, Problem> {
        let Arriving { filled: _until_leased, lease } = held;
        if let Some(mut lease) = lease {
            while lease.bytes() < declared {
                lease = self.enlarge(lease).await?;
            }
            return Ok(lease);
        }
        // A guess is no reason to take one of the few largest leases.
        let last_but_one = self.classes.iter().rev().nth(1).map_or(0, |class| class.most);
        let bytes = declared.saturating_mul(growth).min(last_but_one).max(declared);
        let class = self.classes.iter().position(|class| bytes <= class.most);
        self.take(class.unwrap_or(self.classes.len()), bytes).await
    }

    /// Trades a lease for the whole of the next class.
    pub(super) async fn enlarge(&self, lease: Lease) -> Result<Lease, Problem> {
        self.take(lease.class + 1, usize::MAX).await
    }

    async fn take(&self, class: usize, bytes: usize) -> Result<Lease, Problem> {
        let Class { most, pool } = self.classes.get(class).ok_or_else(|| self.too_large())?;
        // Nothing lies above the last class, so a lease in it must be whole from the start.
        let bytes = if class + 1 == self.classes.len() { *most } else { bytes.clamp(256, *most) };
        let bytes = self.acquire(pool, bytes).await?;
        self.health.pass(Check::RequestMemory);
        Ok(Lease { class, bytes })
    }

    async fn acquire(
        &self,
        pool: &Arc<Semaphore>,
        bytes: usize,
    ) -> Result<OwnedSemaphorePermit, Problem> {
        let acquire = pool.clone().acquire_many_owned(bytes as u32);
        let acquired = tokio::time::timeout(PATIENCE, acquire).await;
        acquired.ok().and_then(Result::ok).ok_or_else(|| self.refusal())
    }

    fn refusal(&self) -> Problem {
        let cause = "too many requests of this size are in flight";
        self.health.fail_for(Check::RequestMemory, cause, REFUSAL_NOTICE);
        Problem::unavailable(cause)
    }
}
