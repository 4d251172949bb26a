//! How far each subscriber has come, for `/subscribers` and `/stats`.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};
use utoipa::ToSchema;
use uuid::Uuid;

use super::{
    DeliveryProgress, Subscribers,
    definition::{StoredProgress, load_each_progress, load_progress},
    progress::Missed,
    subscriber::{BacklogSample, Origin, Subscriber},
};
use crate::{
    broker::topology::subscriber_queue,
    event::Seq,
    storage::{
        Result, StoreError,
        lists::ListKind,
        state::{self, LastError, Trimmed},
    },
};

/// A figure that cannot be read within this time is reported as null.
pub(super) const TIMEOUT: Duration = Duration::from_secs(2);
/// Past this many facts a backlog is estimated from those that were counted.
const MAX_COUNTED: u64 = 10_000;
const PAGE_FACTS: usize = 1000;
/// All subscribers in one answer share this much time for counting their backlogs. Each subscriber
/// reads at least one page, even after the time is up, and goes on if less than a page of the log is
/// left. So a slow store never turns the count of a short log into an estimate.
const COUNTING_TIME: Duration = Duration::from_millis(100);

/// With a larger backlog, a subscriber counts as behind. The dashboard has the same number.
const SMALL_BACKLOG: u64 = 1000;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = SubscriberState)]
pub enum State {
    Healthy,
    Failing,
    Disabled,
    Orphaned,
}

impl State {
    fn of_active(is_failing: bool) -> Self {
        if is_failing { Self::Failing } else { Self::Healthy }
    }
}

#[derive(Clone, Copy)]
enum Count {
    Exact(u64),
    Estimated(u64),
}

/// A figure that cannot be read is null, never 0.
#[derive(Default, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = SubscriberStatus)]
pub struct Status {
    pub state: Option<State>,
    /// Every fact up to this seq is done. Null for one that is fed by a queue.
    pub cursor: Option<u64>,
    /// The facts that it still owes. It may be an estimate when it is large.
    pub backlog: Option<u64>,
    /// Something that it still owes has failed, and it is neither disabled nor orphaned.
    pub failing: Option<bool>,
    pub last_error: Option<String>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub last_error_at: Option<Timestamp>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub next_attempt_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub missed: Option<Missed>,
}

impl Subscribers {
    pub(super) async fn queue_status(&self, name: &str) -> Status {
        let (queue, deadline) = (subscriber_queue(name), Instant::now() + TIMEOUT);
        let (depth, errors) = tokio::join!(
            timeout_at(deadline, self.context.broker.depth(&queue)),
            timeout_at(deadline, LastError::load_all(&*self.context.store)),
        );
        let last = errors.ok().and_then(Result::ok).map(|mut errors| errors.remove(&queue));
        let failing = last.as_ref().map(|last| last.as_ref().is_some_and(|last| last.ongoing));
        Status {
            state: failing.map(State::of_active),
            backlog: depth.ok().and_then(Result::ok).map(|depth| depth.messages),
            failing,
            last_error_at: last.iter().flatten().next().map(|last| last.at),
            last_error: last.flatten().map(|last| last.message),
            ..Status::default()
        }
    }

    /// Returns the statuses in the order of `subscribers`.
    pub(super) async fn statuses_of(&self, subscribers: &[Arc<Subscriber>]) -> Vec<Status> {
        let deadline = Instant::now() + TIMEOUT;
        let stored = self.progress_elsewhere(subscribers, deadline).await;
        self.statuses_from(subscribers, stored, deadline).await
    }

    /// Keeps only the first `limit` of the subscribers that are in `state`, if one is given, and
    /// returns their statuses.
    pub(super) async fn statuses_of_first(
        &self,
        subscribers: &mut Vec<Arc<Subscriber>>,
        state: Option<State>,
        limit: usize,
    ) -> Result<Vec<Status>> {
        if state.is_some() {
            let ids = Vec::from_iter(subscribers.iter().map(|subscriber| subscriber.id()));
            let stored = load_each_progress(&*self.context.store, &ids).await?;
            subscribers.retain(|subscriber| subscriber.state(&stored) == state);
        }
        subscribers.truncate(limit);
        Ok(self.statuses_of(subscribers).await)
    }

    /// Loads the stored progress of the subscribers that this node is not pushing. The result is
    /// empty if the read fails or times out.
    pub(super) async fn progress_elsewhere(
        &self,
        subscribers: &[Arc<Subscriber>],
        deadline: Instant,
    ) -> StoredProgress {
        let elsewhere = subscribers.iter().filter(|subscriber| !subscriber.is_pushing());
        let ids: Vec<Uuid> = elsewhere.map(|subscriber| subscriber.id()).collect();
        let read = timeout_at(deadline, load_each_progress(&*self.context.store, &ids)).await;
        read.ok().and_then(Result::ok).unwrap_or_default()
    }

    pub(super) async fn statuses_from(
        &self,
        subscribers: &[Arc<Subscriber>],
        stored: StoredProgress,
        deadline: Instant,
    ) -> Vec<Status> {
        let unread = |subscriber: &Arc<Subscriber>| {
            let state = subscriber.state(&stored);
            Status {
                state,
                failing: state.map(|state| state == State::Failing),
                ..Status::default()
            }
        };
        let mut statuses: Vec<Status> = subscribers.iter().map(unread).collect();
        if !subscribers.is_empty() {
            let _ = timeout_at(deadline, self.fill_in(subscribers, stored, &mut statuses)).await;
        }
        statuses
    }

    async fn fill_in(
        &self,
        subscribers: &[Arc<Subscriber>],
        mut stored: StoredProgress,
        statuses: &mut [Status],
    ) -> Result<()> {
        let (store, tail) = (&*self.context.store, &self.context.tail);
        let (head, Trimmed { through: trimmed, .. }, with_again) = tokio::try_join!(
            tail.fresh_head(),
            state::TRIMMED.load(store),
            store.list_owners(ListKind::Again)
        )?;
        if head > 0 {
            tail.wait_past(head - 1).await;
        }
        let count_until = Instant::now() + COUNTING_TIME;
        for (subscriber, place) in subscribers.iter().zip(statuses) {
            let progress = match stored.remove(&subscriber.id()) {
                _ if subscriber.is_pushing() => subscriber.follower.read(DeliveryProgress::clone),
                Some(Err(StoreError::Damaged(_))) => continue,
                Some(progress) => progress?,
                None => load_progress(store, subscriber.id()).await?,
            };
            let mut status = subscriber.status(&progress, trimmed, count_until).await?;
            if with_again.contains(&subscriber.id()) {
                let again = store.count_items(ListKind::Again.of(subscriber.id())).await?;
                status.backlog = status.backlog.map(|backlog| backlog + again);
            }
            *place = status;
        }
        Ok(())
    }
}

impl Subscriber {
    fn inactive_state(&self) -> Option<State> {
        let state = if self.origin == Origin::Orphaned { State::Orphaned } else { State::Disabled };
        (!self.is_active()).then_some(state)
    }

    /// Returns the state, or `None` if the progress is needed and could not be read. This method
    /// does no I/O, so it is cheap enough to call for every subscriber.
    pub(super) fn state(&self, stored: &StoredProgress) -> Option<State> {
        self.inactive_state().or_else(|| {
            let is_failing = match stored.get(&self.id()) {
                _ if self.is_pushing() => self.follower.read(DeliveryProgress::is_failing),
                progress => progress?.as_ref().ok()?.is_failing(),
            };
            Some(State::of_active(is_failing))
        })
    }

    async fn status(
        &self,
        progress: &DeliveryProgress,
        trimmed: Seq,
        count_until: Instant,
    ) -> Result<Status> {
        let head = self.context.tail.head();
        let unlisted = self.count_unlisted(progress, trimmed, head, count_until).await?;
        let (Count::Exact(count) | Count::Estimated(count)) = unlisted;
        let backlog = count + progress.listed_count() as u64;
        // An idle subscriber advances its cursor only now and then, so the head is reported as the
        // cursor when nothing is owed.
        let is_caught_up = backlog == 0 && matches!(unlisted, Count::Exact(_));
        let state =
            self.inactive_state().unwrap_or_else(|| State::of_active(progress.is_failing()));
        let is_failing = state == State::Failing;
        self.was_behind.store(self.is_active() && backlog > SMALL_BACKLOG, Relaxed);
        let (last_error_at, last_error) = progress.last_error.clone().unzip();
        Ok(Status {
            state: Some(state),
            cursor: Some(if is_caught_up {
                head.max(progress.cursor())
            } else {
                progress.cursor()
            }),
            backlog: Some(backlog),
            failing: Some(is_failing),
            last_error,
            last_error_at,
            next_attempt_at: progress.next_attempt_at().filter(|_| is_failing),
            missed: progress.missed,
        })
    }

    async fn count_unlisted(
        &self,
        progress: &DeliveryProgress,
        trimmed: Seq,
        head: Seq,
        until: Instant,
    ) -> Result<Count> {
        let from = progress.listed_through();
        let owes_all_after = from == progress.through();
        if self.spec.selection.is_everything() && owes_all_after && from >= trimmed {
            return Ok(Count::Exact(head.saturating_sub(from)));
        }
        let mut sample = self.backlog_sample.lock().await;
        if sample.of != (from, progress.through()) {
            *sample = BacklogSample { of: (from, progress.through()), reached: from, count: 0 };
        }
        while sample.reached < head && sample.count < MAX_COUNTED {
            let page = self.source.read_forward(sample.reached, PAGE_FACTS).await?;
            let owed =
                page.facts.iter().filter(|fact| progress.owes_unlisted(fact.seq(), fact.subject()));
            sample.count += owed.count() as u64;
            sample.reached = page.through;
            let is_near_head = sample.reached + PAGE_FACTS as Seq >= head;
            if Instant::now() > until && !is_near_head {
                break;
            }
        }
        if sample.reached >= head {
            return Ok(Count::Exact(sample.count));
        }
        let share = (sample.reached - from).max(1) as f64 / (head - from) as f64;
        Ok(Count::Estimated((sample.count as f64 / share).round() as u64))
    }
}
