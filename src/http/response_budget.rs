//! Bounds the memory of everything that waits to be sent: large responses, and the pages of feed
//! clients.
//!
//! A connection gets one small chunk at a time, and the rest stays here. When the budget is full,
//! the value that has waited longest for its reader is evicted, so stalled readers cannot starve
//! the others. After an eviction, a feed reads its page again, and a response is cut off.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use actix_web::{
    FromRequest, HttpMessage, HttpRequest, HttpResponse,
    body::{BodySize, MessageBody, SizedStream},
    dev::Payload,
    web::Data,
};
use bytes::{Buf, Bytes};
use futures_util::{FutureExt, future::LocalBoxFuture, stream};
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep, timeout},
};

use super::{Answer, Problem};
use crate::runtime::memory::MemoryBudget;

/// The amount that a connection is given at a time.
pub const CHUNK_BYTES: usize = 32 << 10;
const MAX_BYTES: usize = MemoryBudget::ANSWERS;
/// A reader that has taken no chunk for this long counts as stalled.
const STALL_TIMEOUT: Duration = Duration::from_millis(250);
const ROOM_POLL: Duration = Duration::from_millis(10);
/// Building a page takes several times its size in memory, so only this many are built at once.
const MAX_CONCURRENT_PAGES: usize = 4;
const WAIT_TIMEOUT: Duration = Duration::from_secs(15);

pub struct ResponseBudget {
    holders: Mutex<Holders>,
    page_permits: Arc<Semaphore>,
}

#[derive(Default)]
struct Holders {
    by_id: HashMap<u64, (Arc<dyn Holder>, usize)>,
    bytes: usize,
    last_id: u64,
}

trait Holder: Send + Sync {
    fn used_at(&self) -> Instant;
    fn evict(&self);
}

struct Slot<T>(Mutex<(Option<T>, Instant)>);

impl<T: Send> Holder for Slot<T> {
    fn used_at(&self) -> Instant {
        self.0.lock().1
    }

    fn evict(&self) {
        self.0.lock().0 = None;
    }
}

/// A value that the budget may evict while it is idle.
pub struct Held<T> {
    budget: Arc<ResponseBudget>,
    id: u64,
    slot: Arc<Slot<T>>,
}

impl<T> Held<T> {
    /// Returns `None` if the value has been evicted.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        let (value, used_at) = &mut *self.slot.0.lock();
        *used_at = Instant::now();
        value.as_mut().map(work)
    }
}

impl<T> Drop for Held<T> {
    fn drop(&mut self) {
        self.budget.holders.lock().remove(self.id);
    }
}

impl Holders {
    fn remove(&mut self, id: u64) -> Option<Arc<dyn Holder>> {
        let (holder, bytes) = self.by_id.remove(&id)?;
        self.bytes -= bytes;
        Some(holder)
    }

    /// Evicts stalled values, and returns whether `bytes` now fit. A single chunk always fits, and
    /// so does any value if the budget is empty.
    fn make_room(&mut self, bytes: usize) -> bool {
        while bytes > CHUNK_BYTES && self.bytes + bytes > MAX_BYTES {
            let by_use = self.by_id.iter().map(|(id, (holder, _))| (holder.used_at(), *id));
            match by_use.min() {
                Some((used_at, _)) if used_at.elapsed() < STALL_TIMEOUT => return false,
                Some((_, id)) => self.remove(id).iter().for_each(|holder| holder.evict()),
                None => break,
            }
        }
        true
    }
}

impl Default for ResponseBudget {
    fn default() -> Self {
        Self {
            holders: Mutex::default(),
            page_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_PAGES)),
        }
    }
}

impl ResponseBudget {
    /// Waits for room. The value is in memory meanwhile, so callers bound how many of them wait.
    pub async fn hold<T: Send + 'static>(self: &Arc<Self>, value: T, bytes: usize) -> Held<T> {
        loop {
            if let mut holders = self.holders.lock()
                && holders.make_room(bytes)
            {
                let slot = Arc::new(Slot(Mutex::new((Some(value), Instant::now()))));
                let id = holders.last_id + 1;
                holders.by_id.insert(id, (slot.clone(), bytes));
                (holders.last_id, holders.bytes) = (id, holders.bytes + bytes);
                return Held { budget: self.clone(), id, slot };
            }
            sleep(ROOM_POLL).await;
        }
    }

    /// Turns a large response into a stream of chunks from the budget.
    pub async fn send(self: &Arc<Self>, response: HttpResponse) -> Answer {
        let BodySize::Sized(size) = response.body().size() else { return Ok(response) };
        if size <= CHUNK_BYTES as u64 {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let body = match body.try_into_bytes() {
            Ok(bytes) => bytes,
            Err(stream) => return Ok(head.set_body(stream)),
        };
        let held =
            timeout(WAIT_TIMEOUT, self.hold(body, size as usize)).await.map_err(|_| busy())?;
        let chunks = std::iter::from_fn(move || {
            // A copy, since a slice would keep the whole body alive.
            let chunk = held.with(|rest| {
                let chunk = Bytes::copy_from_slice(&rest[..rest.len().min(CHUNK_BYTES)]);
                rest.advance(chunk.len());
                chunk
            });
            match chunk {
                Some(chunk) => (!chunk.is_empty()).then_some(Ok(chunk)),
                None => Some(Err(io::Error::other("the reader has stalled"))),
            }
        });
        Ok(head.set_body(SizedStream::new(size, stream::iter(chunks))).map_into_boxed_body())
    }
}

/// The extractor for a handler that reads megabytes from the store. It waits for a permit.
pub struct PagePermit;

/// Kept in the request, because the page takes memory until its response is in the budget.
pub(super) struct HeldPagePermit(
    #[expect(dead_code, reason = "held only to be dropped")] OwnedSemaphorePermit,
);

impl FromRequest for PagePermit {
    type Error = Problem;
    type Future = LocalBoxFuture<'static, Result<Self, Problem>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = request.clone();
        let acquire = async move {
            let permits =
                request.app_data::<Data<ResponseBudget>>().ok_or_else(busy)?.page_permits.clone();
            let permit = timeout(WAIT_TIMEOUT, permits.acquire_owned()).await;
            let permit = permit.ok().and_then(Result::ok).ok_or_else(busy)?;
            request.extensions_mut().insert(HeldPagePermit(permit));
            Ok(Self)
        };
        acquire.boxed_local()
    }
}

fn busy() -> Problem {
    Problem::unavailable("too many large answers are being sent; repeat the request")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn room_is_taken_from_the_reader_that_has_stalled_and_never_from_one_that_reads() {
        let budget = Arc::new(ResponseBudget::default());
        let (reading, stalled) =
            (budget.hold((), MAX_BYTES / 2).await, budget.hold((), MAX_BYTES / 2).await);
        let read = async {
            loop {
                reading.with(|()| ()).unwrap();
                sleep(STALL_TIMEOUT / 2).await;
            }
        };
        let others = async {
            drop(budget.hold((), MAX_BYTES / 2).await);
            assert!(stalled.with(|()| ()).is_none());
            assert!(timeout(WAIT_TIMEOUT, budget.hold((), MAX_BYTES)).await.is_err());
        };
        tokio::select! { () = read => {}, () = others => {} }
        drop(reading);
        assert_eq!(budget.holders.lock().bytes, 0);
    }
}
