//! Bounds the memory of all requests in flight.
//!
//! A body that is still arriving reserves only the bytes received so far, from one pool. A complete
//! body needs a permit, which also covers its events. Each size class has its own pool of permits,
//! so that large requests cannot starve small ones. A request only ever waits for a larger class
//! than it holds, so requests cannot deadlock.

use std::{num::NonZero, sync::Arc, time::Duration};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Problem;
use crate::{
    config::Limits,
    runtime::health::{Check, Health},
};

const PERMIT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the node reports not ready after it has refused a request for lack of memory, unless
/// another request gets a permit first.
const REFUSAL_FAULT_DURATION: Duration = Duration::from_secs(3);

/// The memory for events that are handed to the consumer already parsed.
const DRAFTS_POOL_BYTES: usize = 16 << 20;
/// The drafts of a body's events usually fit into this many times its size, and one more draft.
const DRAFTS_GROWTH: usize = 4;

pub struct RequestBudget {
    drafts: Arc<Semaphore>,
    parser_threads: Arc<Semaphore>,
    arriving: Arc<Semaphore>,
    /// Smallest first. The last is for requests up to the limit.
    classes: Vec<Class>,
    health: Arc<Health>,
    pub(super) body_timeout: Duration,
}

/// The memory that a body has reserved while it arrives.
#[derive(Default)]
pub(super) struct Arriving {
    filled: Option<OwnedSemaphorePermit>,
    /// Taken early, when the pool for arriving bodies had no room.
    permit: Option<MemoryPermit>,
}

struct Class {
    max_bytes: usize,
    pool: Arc<Semaphore>,
}

/// Permission to hold a body of some size, and events of twice that size.
pub struct MemoryPermit {
    class: usize,
    bytes: OwnedSemaphorePermit,
}

impl MemoryPermit {
    pub fn bytes(&self) -> usize {
        self.bytes.num_permits()
    }
}

impl RequestBudget {
    pub fn new(limits: &Limits, health: Arc<Health>) -> Self {
        let limit = limits.request_bytes.as_u64() as usize;
        let smaller = [(64 << 10, 8 << 20), (4 << 20, 24 << 20)]
            .into_iter()
            .filter(|(max_bytes, _)| *max_bytes < limit);
        // Under a low limit, the last class is the only one, and must hold many requests.
        let largest_pool = (limit * limits.large_requests).max(8 << 20);
        let sizes = smaller.chain([(limit, largest_pool)]);
        let classes = sizes
            .map(|(max_bytes, pool)| Class { max_bytes, pool: Arc::new(Semaphore::new(pool)) });
        // Even beside the largest requests, each core has a thread for the others.
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let parser_threads = cores + limits.large_requests;
        Self {
            drafts: Arc::new(Semaphore::new(DRAFTS_POOL_BYTES)),
            parser_threads: Arc::new(Semaphore::new(parser_threads)),
            arriving: Arc::new(Semaphore::new(largest_pool)),
            classes: classes.collect(),
            health,
            body_timeout: limits.body_timeout,
        }
    }

    pub(super) fn check_size(&self, bytes: usize) -> Result<(), Problem> {
        if bytes > self.limit() { Err(self.too_large()) } else { Ok(()) }
    }

    fn limit(&self) -> usize {
        self.classes.last().map_or(0, |class| class.max_bytes)
    }

    fn too_large(&self) -> Problem {
        Problem::too_large(format!(
            "the request, once decoded, is past the limit of {} bytes (limits.request_bytes)",
            self.limit()
        ))
    }

    /// Reserves memory for the `filled` bytes of a body that is expected to reach `expected` bytes.
    ///
    /// Many bodies at once could each fill a part of the pool, and all wait for the rest. So when
    /// the pool is full, a fast sender takes its permit early, and is sure to finish. A slow sender
    /// would hold that permit for minutes, so it has to wait for the pool.
    pub(super) async fn reserve(
        &self,
        held: &mut Arriving,
        filled: usize,
        expected: usize,
        is_fast: bool,
    ) -> Result<(), Problem> {
        if is_fast && held.permit.as_ref().is_some_and(|permit| permit.bytes() >= filled) {
            return Ok(());
        }
        let more = filled - held.filled.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        let more = match self.arriving.clone().try_acquire_many_owned(more as u32) {
            Ok(more) => more,
            Err(_) if is_fast => {
                held.permit = Some(self.acquire_for_body(std::mem::take(held), expected, 1).await?);
                return Ok(());
            }
            // The sender has slowed down, and the bodies in the pool may be waiting for its permit.
            Err(_) if held.permit.is_some() => return Err(self.refusal()),
            Err(_) => self.acquire(&self.arriving, more).await?,
        };
        match &mut held.filled {
            Some(filled) => filled.merge(more),
            None => held.filled = Some(more),
        }
        held.permit = None;
        Ok(())
    }

    /// Acquires the permit for a body of `declared` bytes, which is likely to need `growth` times
    /// that.
    pub(super) async fn acquire_for_body(
        &self,
        held: Arriving,
        declared: usize,
        growth: usize,
    ) -> Result<MemoryPermit, Problem> {
        let Arriving { filled: _until_replaced, permit } = held;
        if let Some(mut permit) = permit {
            while permit.bytes() < declared {
                permit = self.enlarge(permit).await?;
            }
            return Ok(permit);
        }
        // The growth is only an estimate, so it never justifies one of the few largest permits.
        let second_largest = self.classes.iter().rev().nth(1).map_or(0, |class| class.max_bytes);
        let bytes = declared.saturating_mul(growth).min(second_largest).max(declared);
        let class = self.classes.iter().position(|class| bytes <= class.max_bytes);
        self.take(class.unwrap_or(self.classes.len()), bytes).await
    }

    /// Takes memory for the parsed events of a body, or for its first ones, if there is any. A request
    /// never waits for it, since the consumer can parse the events again.
    pub fn try_for_drafts(&self, body_bytes: usize) -> Option<OwnedSemaphorePermit> {
        let bytes = (DRAFTS_GROWTH * body_bytes + 1024).min(DRAFTS_POOL_BYTES / 2);
        self.drafts.clone().try_acquire_many_owned(bytes as u32).ok()
    }

    /// Waits for the right to parse a body on a thread of its own. More threads than cores would be no
    /// faster, and each thread keeps megabytes of its own.
    pub async fn parser_thread(&self) -> Option<OwnedSemaphorePermit> {
        self.parser_threads.clone().acquire_owned().await.ok()
    }

    /// Exchanges a permit for a full-size one of the next class.
    pub async fn enlarge(&self, permit: MemoryPermit) -> Result<MemoryPermit, Problem> {
        self.take(permit.class + 1, usize::MAX).await
    }

    async fn take(&self, class: usize, bytes: usize) -> Result<MemoryPermit, Problem> {
        let Class { max_bytes, pool } = self.classes.get(class).ok_or_else(|| self.too_large())?;
        // A permit of the last class cannot be enlarged, so it is full-size from the start.
        let bytes =
            if class + 1 == self.classes.len() { *max_bytes } else { bytes.clamp(256, *max_bytes) };
        let bytes = self.acquire(pool, bytes).await?;
        self.health.pass(Check::RequestMemory);
        Ok(MemoryPermit { class, bytes })
    }

    async fn acquire(
        &self,
        pool: &Arc<Semaphore>,
        bytes: usize,
    ) -> Result<OwnedSemaphorePermit, Problem> {
        let acquire = pool.clone().acquire_many_owned(bytes as u32);
        let acquired = tokio::time::timeout(PERMIT_TIMEOUT, acquire).await;
        acquired.ok().and_then(Result::ok).ok_or_else(|| self.refusal())
    }

    fn refusal(&self) -> Problem {
        let cause = "too many requests of this size are in flight";
        self.health.fail_for(Check::RequestMemory, cause, REFUSAL_FAULT_DURATION);
        Problem::unavailable(cause)
    }
}
