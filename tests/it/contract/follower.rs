//! Leases, compare-and-set, and the follower that is built on them.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::join_all;
use parking_lot::Mutex;
use throughline::{
    runtime::outage::TaskError,
    storage::{
        SaveOutcome::{Conflict, Saved},
        StateValue, Store,
        log::{Follower, FollowerJob, Lease},
    },
};
use tokio::{sync::watch, task::JoinHandle};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::support::{site::Site, until};

crate::on_both_backends!(
    a_lease_has_one_holder_until_it_is_given_up_or_runs_out,
    leases_of_different_names_are_independent_and_can_be_deleted,
    of_many_that_compare_and_set_at_once_one_wins,
    the_next_follower_goes_on_where_a_stopped_one_ended,
    a_cursor_that_someone_else_has_moved_back_stands,
);

const LONG: Duration = Duration::from_secs(600);
const CURSOR: &str = "cursor:test";

async fn a_lease_has_one_holder_until_it_is_given_up_or_runs_out(site: Site) {
    let store = site.backend().await.store;
    let lease = async |node, millis| {
        store.lease("relay", Uuid::from_u128(node), Duration::from_millis(millis)).await.unwrap()
    };
    assert!(lease(1, 600_000).await && !lease(2, 600_000).await && lease(1, 600_000).await);
    assert!(!lease(2, 0).await && lease(1, 0).await && lease(2, 50).await);
    until("the lease to run out", async || lease(1, 600_000).await).await;
}

async fn leases_of_different_names_are_independent_and_can_be_deleted(site: Site) {
    let store = site.backend().await.store;
    let lease = async |name| store.lease(name, Uuid::new_v4(), LONG).await.unwrap();
    for name in ["a", "$a"] {
        let taken = join_all((0..8).map(|_| lease(name))).await;
        assert_eq!(taken.iter().filter(|taken| **taken).count(), 1, "{name}");
    }
    store.delete_lease("a").await.unwrap();
    assert!(lease("a").await && !lease("$a").await);
}

fn value(key: &str, version: u64, value: impl ToString) -> StateValue {
    StateValue { key: key.into(), version, value: value.to_string() }
}

async fn of_many_that_compare_and_set_at_once_one_wins(site: Site) {
    let store = site.backend().await.store;
    store.advance_state(value("key2", 1, 1)).await.unwrap();
    for (expected, version) in [(None, 5), (Some(5), 2)] {
        let set = |n| store.compare_and_set_state(expected, value("key", version, n));
        let won: Vec<bool> = join_all((0..8).map(set))
            .await
            .into_iter()
            .map(|outcome| outcome.unwrap() == Saved)
            .collect();
        assert_eq!(won.iter().filter(|won| **won).count(), 1);
        let winner = won.iter().position(|won| *won).unwrap();
        assert_eq!(store.state_value("key").await.unwrap(), Some(value("key", version, winner)));
    }
    store.delete_state("key").await.unwrap();
    assert_eq!(store.compare_and_set_state(Some(2), value("key", 3, 0)).await.unwrap(), Conflict);
    assert_eq!(store.state("key").await.unwrap(), [value("key2", 1, 1)]);
}

/// Does one seq after another, up to a limit that the test raises.
struct Counting {
    limit: watch::Sender<u64>,
    done: Mutex<Vec<u64>>,
}

#[async_trait]
impl FollowerJob for Counting {
    async fn check_ready(&self) -> Result<(), TaskError> {
        Ok(())
    }

    async fn follow(&self, follower: &Follower, stop: &CancellationToken) -> Result<(), TaskError> {
        let mut limit = self.limit.subscribe();
        let has_work = |limit: &u64| *limit > follower.cursor();
        while stop.run_until_cancelled(limit.wait_for(has_work)).await.is_some() {
            let seq = follower.cursor() + 1;
            self.done.lock().push(seq);
            follower.advance(seq);
        }
        Ok(())
    }
}

struct Running {
    job: Arc<Counting>,
    stop: CancellationToken,
    task: JoinHandle<()>,
}

impl Running {
    fn start(store: &Arc<dyn Store>, limit: u64) -> Self {
        let job = Arc::new(Counting { limit: watch::Sender::new(limit), done: Mutex::default() });
        let (follower, stop) = (
            Follower::new(store.clone(), Lease::new(store.clone(), "test"), CURSOR),
            CancellationToken::new(),
        );
        let (task_job, task_stop) = (job.clone(), stop.clone());
        let task = tokio::spawn(async move {
            follower.run(&*task_job, &task_stop).await.unwrap();
        });
        Self { job, stop, task }
    }

    async fn done(&self, count: usize) -> Vec<u64> {
        until("the job", async || self.job.done.lock().len() >= count).await;
        self.job.done.lock().clone()
    }

    async fn stop(self) {
        self.stop.cancel();
        self.task.await.unwrap()
    }
}

async fn the_next_follower_goes_on_where_a_stopped_one_ended(site: Site) {
    let store = site.backend().await.store;
    let first = Running::start(&store, 2);
    first.done(2).await;
    let second = Running::start(&store, 6);
    first.job.limit.send_replace(4);
    assert_eq!(first.done(4).await, [1, 2, 3, 4]);
    first.stop().await;
    assert_eq!(second.done(2).await, [5, 6]);

    second.stop().await;
    store.delete_state(CURSOR).await.unwrap();
    assert_eq!(Running::start(&store, 1).done(1).await, [1]);
}

async fn a_cursor_that_someone_else_has_moved_back_stands(site: Site) {
    let store = site.backend().await.store;
    let running = Running::start(&store, 3);
    let stored = async || store.state_value(CURSOR).await.unwrap();
    until("the save", async || stored().await.is_some_and(|cursor| cursor.value == "3")).await;
    let version = stored().await.unwrap().version;
    let moved_back = store.compare_and_set_state(Some(version), value(CURSOR, version + 1, 1));
    assert_eq!(moved_back.await.unwrap(), Saved);

    running.job.limit.send_replace(4);
    assert_eq!(running.done(7).await, [1, 2, 3, 4, 2, 3, 4]);
    running.stop().await;
    assert_eq!(stored().await.unwrap().value, "4");
}
