//! Bounds the memory of all that waits to be sent: large answers, and the pages of feed clients.
//!
//! A connection is handed one small chunk at a time, and the rest stays here. When there is no room
//! for more, what has waited longest for its reader is dropped, so readers that have stalled keep
//! nothing from the others. A feed then reads its page again, and an answer is cut off.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use actix_web::{
    HttpResponse,
    body::{BodySize, MessageBody, SizedStream},
};
use bytes::{Buf, Bytes};
use futures_util::stream;
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, sleep, timeout},
};

use super::{Answer, Problem};

/// What a connection itself holds.
pub const CHUNK_BYTES: usize = 32 << 10;
const MAX_BYTES: usize = 32 << 20;
/// A reader that has taken no chunk for this long counts as stalled.
const STALL: Duration = Duration::from_millis(250);
const ROOM_POLL: Duration = Duration::from_millis(10);
/// While a page is made it takes several times its size, so only this many are made at once.
const PAGE_TURNS: usize = 4;
const WAIT_TIMEOUT: Duration = Duration::from_secs(15);

pub struct ResponseBudget {
    holders: Mutex<Holders>,
    page_turns: Semaphore,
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

/// A value that the budget may take away while it is not used.
pub struct Held<T> {
    budget: Arc<ResponseBudget>,
    id: u64,
    slot: Arc<Slot<T>>,
}

impl<T> Held<T> {
    /// `None` if the value has been taken away.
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

    /// A chunk always has room, and so has anything that is alone.
    fn make_room(&mut self, bytes: usize) -> bool {
        while bytes > CHUNK_BYTES && self.bytes + bytes > MAX_BYTES {
            let by_use = self.by_id.iter().map(|(id, (holder, _))| (holder.used_at(), *id));
            match by_use.min() {
                Some((used_at, _)) if used_at.elapsed() < STALL => return false,
                Some((_, id)) => self.remove(id).iter().for_each(|holder| holder.evict()),
                None => break,
            }
        }
        true
    }
}

impl Default for ResponseBudget {
    fn default() -> Self {
        Self { holders: Mutex::default(), page_turns: Semaphore::new(PAGE_TURNS) }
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

    pub(super) async fn page_turn(&self) -> Result<SemaphorePermit<'_>, Problem> {
        let turn = timeout(WAIT_TIMEOUT, self.page_turns.acquire()).await;
        turn.ok().and_then(Result::ok).ok_or_else(busy)
    }

    /// Has a large answer sent from the budget.
    pub(super) async fn meter(self: &Arc<Self>, response: HttpResponse) -> Answer {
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
                sleep(STALL / 2).await;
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
