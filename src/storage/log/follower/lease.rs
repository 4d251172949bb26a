//! A named lease. Many followers may share a lease, at no more cost to the store than one follower.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};
use uuid::Uuid;

use crate::{
    runtime::outage::TaskError,
    storage::{LeaseStore, Result},
};

const TERM: Duration = Duration::from_secs(3);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// How often a waiting node asks for the lease. The store's answer is cached for the same time.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Lease {
    store: Arc<dyn LeaseStore>,
    name: String,
    holder: Uuid,
    last_answer: Mutex<Option<(Instant, Result<bool>)>>,
    users: AtomicUsize,
    /// Only the user that has this lock waits for the lease on a timer. The others sleep.
    taking: Mutex<()>,
    /// Only the user that has this lock renews the lease. The others sleep.
    renewing: Mutex<()>,
}

/// One of the followers that share a lease. The lease is given up when its last user is released.
pub struct LeaseUser<'a>(&'a Lease);

impl Lease {
    pub fn new(store: Arc<dyn LeaseStore>, name: &str) -> Arc<Self> {
        let (name, holder) = (name.into(), Uuid::new_v4());
        let (last_answer, users, taking, renewing) = Default::default();
        Arc::new(Self { store, name, holder, last_answer, users, taking, renewing })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn user(&self) -> LeaseUser<'_> {
        self.users.fetch_add(1, Relaxed);
        LeaseUser(self)
    }
}

impl LeaseUser<'_> {
    /// Waits for the lease. If `check_ready` fails, the error is returned, which leaves the lease
    /// to a node that can do the work.
    pub async fn take<F>(&self, check_ready: impl Fn() -> F) -> Result<(), TaskError>
    where
        F: Future<Output = Result<(), TaskError>>,
    {
        let _turn = self.0.taking.lock().await;
        loop {
            check_ready().await?;
            if self.try_hold().await? {
                return Ok(());
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Takes or renews the lease, unless another node holds it.
    pub async fn try_hold(&self) -> Result<bool> {
        let Lease { store, name, holder, last_answer, .. } = self.0;
        let mut last_answer = last_answer.lock().await;
        if let Some((at, answer)) = &*last_answer
            && at.elapsed() < POLL_INTERVAL
        {
            return answer.clone();
        }
        let answer = store.lease(name, *holder, TERM).await;
        if matches!((&*last_answer, &answer), (Some((_, Ok(true))), Ok(false))) {
            tracing::warn!(lease = name, "another node has taken the lease");
        }
        *last_answer = Some((Instant::now(), answer.clone()));
        answer
    }

    /// Renews the lease, and returns when it is lost. Each waiting user then gets the `renewing`
    /// lock in turn, sees the loss, and returns too.
    pub async fn renew_until_lost(&self) -> Result<()> {
        let _turn = self.0.renewing.lock().await;
        while self.try_hold().await? {
            sleep(RENEWAL_INTERVAL).await;
        }
        Ok(())
    }

    pub async fn release(self) -> Result<()> {
        let lease = self.0;
        drop(self);
        let mut last_answer = lease.last_answer.lock().await;
        let was_held = |(_, answer): &mut (_, Result<bool>)| matches!(answer, Ok(true));
        if lease.users.load(Relaxed) == 0 && last_answer.take_if(was_held).is_some() {
            lease.store.lease(&lease.name, lease.holder, Duration::ZERO).await?;
        }
        Ok(())
    }
}

impl Drop for LeaseUser<'_> {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Relaxed);
    }
}
