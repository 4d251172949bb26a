//! Bounds the memory of all requests in flight.
//!
//! Each size class has its own pool, so that large requests cannot keep small ones out. A request
//! only ever waits for a larger class than it holds, so no two can wait for each other.

use std::{sync::Arc, time::Duration};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{config::Limits, http::Problem};

const PATIENCE: Duration = Duration::from_secs(10);

pub struct Budget {
    /// Smallest first. The last is for requests up to the limit.
    classes: Vec<Class>,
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
    pub fn new(limits: &Limits) -> Self {
        let limit = limits.request_bytes.as_u64() as usize;
        let smaller = [(64 << 10, 8 << 20), (4 << 20, 24 << 20)]
            .into_iter()
            .filter(|(most, _)| *most < limit);
        // Under a low limit, the last class is the only one, and must hold many requests.
        let sizes = smaller.chain([(limit, (limit * limits.large_requests).max(8 << 20))]);
        let classes =
            sizes.map(|(most, pool)| Class { most, pool: Arc::new(Semaphore::new(pool)) });
        Self { classes: classes.collect() }
    }

    /// For a body of `declared` bytes, which is likely to need `growth` times that.
    pub(super) async fn lease(
        &self,
        declared: Option<usize>,
        growth: usize,
    ) -> Result<Lease, Problem> {
        let Some(declared) = declared else { return self.take(0, usize::MAX).await };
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
        let Some(Class { most, pool }) = self.classes.get(class) else {
            let limit = self.classes.last().map_or(0, |class| class.most);
            return Err(Problem::too_large(format!(
                "the request, once decoded, is past the limit of {limit} bytes (limits.request_bytes)"
            )));
        };
        // Nothing lies above the last class, so a lease in it must be whole from the start.
        let bytes = if class + 1 == self.classes.len() { *most } else { bytes.clamp(256, *most) };
        match tokio::time::timeout(PATIENCE, pool.clone().acquire_many_owned(bytes as u32)).await {
            Ok(Ok(bytes)) => Ok(Lease { class, bytes }),
            _ => Err(Problem::unavailable("too many requests of this size are in flight")),
        }
    }
}
