//! How far each subscriber has come, for `/subscribers` and `/stats`.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use jiff::Timestamp;
use serde::Serialize;
use tokio::time::{Instant, timeout_at};
use utoipa::ToSchema;

use super::{
    ListKind, Progress, Subscribers,
    definition::load_progress,
    subscriber::{BacklogSample, Origin, Subscriber},
};
use crate::{
    broker::topology::subscriber_queue,
    event::Seq,
    storage::{
        Result,
        state::{self, LastError, Trimmed},
    },
};

/// A figure that takes longer is null.
const TIMEOUT: Duration = Duration::from_secs(2);
/// Past this many facts a backlog is estimated from those that were counted.
const MAX_COUNTED: u64 = 10_000;
const PAGE_FACTS: usize = 1000;
/// The time for counting, of all the subscribers in one answer together. Each reads a page at least.
const COUNTING_TIME: Duration = Duration::from_millis(100);

/// A figure that cannot be read is null, never 0.
#[derive(Default, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = SubscriberStatus)]
pub struct Status {
    /// Every fact up to this seq is done. Null for one that is fed by a queue.
    pub cursor: Option<u64>,
    /// The facts that it still owes. It may be an estimate when it is large.
    pub backlog: Option<u64>,
    /// Something that it still owes has failed.
    pub failing: Option<bool>,
    pub last_error: Option<String>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub last_error_at: Option<Timestamp>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub next_attempt_at: Option<Timestamp>,
}

impl Subscribers {
    /// By name. Past `limit`, those of the file are preferred.
    pub async fn statuses(&self, limit: usize) -> BTreeMap<String, Status> {
        let with_queue = self.in_file.values().filter(|spec| spec.has_queue());
        let with_queue = join_all(
            with_queue.map(async |spec| (spec.name.clone(), self.queue_status(&spec.name).await)),
        );
        let mut all = self.all();
        all.sort_by_key(|subscriber| subscriber.origin != Origin::File);
        all.truncate(limit);
        let (with_queue, following) = tokio::join!(with_queue, self.statuses_of(&all));
        all.iter()
            .map(|subscriber| subscriber.spec.name.clone())
            .zip(following)
            .chain(with_queue)
            .collect()
    }

    pub(super) async fn queue_status(&self, name: &str) -> Status {
        let (queue, deadline) = (subscriber_queue(name), Instant::now() + TIMEOUT);
        let (depth, errors) = tokio::join!(
            timeout_at(deadline, self.context.broker.depth(&queue)),
            timeout_at(deadline, LastError::load_all(&*self.context.store)),
        );
        let last = errors.ok().and_then(Result::ok).map(|mut errors| errors.remove(&queue));
        Status {
            backlog: depth.ok().and_then(Result::ok).map(|depth| depth.messages),
            failing: last.as_ref().map(|last| last.as_ref().is_some_and(|last| last.ongoing)),
            last_error_at: last.iter().flatten().next().map(|last| last.at),
            last_error: last.flatten().map(|last| last.message),
            ..Status::default()
        }
    }

    /// In the order given.
    pub(super) async fn statuses_of(&self, subscribers: &[Arc<Subscriber>]) -> Vec<Status> {
        let mut statuses = Vec::new();
        if !subscribers.is_empty() {
            let _ =
                timeout_at(Instant::now() + TIMEOUT, self.add_statuses(subscribers, &mut statuses))
                    .await;
        }
        statuses.resize_with(subscribers.len(), Status::default);
        statuses
    }

    async fn add_statuses(
        &self,
        subscribers: &[Arc<Subscriber>],
        statuses: &mut Vec<Status>,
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
        let elsewhere = subscribers.iter().filter(|subscriber| !subscriber.is_pushing()).count();
        let mut stored =
            if elsewhere > 4 { self.stored_progress().await? } else { Default::default() };
        let count_until = Instant::now() + COUNTING_TIME;
        for subscriber in subscribers {
            let progress = match stored.remove(&subscriber.id()) {
                _ if subscriber.is_pushing() => subscriber.follower.read(Progress::clone),
                Some(progress) => progress,
                None => load_progress(store, subscriber.id()).await?,
            };
            let mut status = subscriber.status(&progress, trimmed, count_until).await?;
            if with_again.contains(&subscriber.id()) {
                let again = store.count_items(ListKind::Again.of(subscriber.id())).await?;
                status.backlog = status.backlog.map(|backlog| backlog + again);
            }
            statuses.push(status);
        }
        Ok(())
    }
}

impl Subscriber {
    async fn status(
        &self,
        progress: &Progress,
        trimmed: Seq,
        count_until: Instant,
    ) -> Result<Status> {
        let head = self.context.tail.head();
        let unlisted = if progress.awaits_queue {
            None
        } else {
            Some(self.count_unlisted(progress, trimmed, head, count_until).await?)
        };
        let backlog = unlisted.map(|(count, _)| count + progress.listed_count() as u64);
        // One that is idle moves its own cursor only now and then.
        let is_caught_up = backlog == Some(0) && unlisted.is_some_and(|(_, is_exact)| is_exact);
        let is_failing = progress.is_failing();
        let (last_error_at, last_error) = progress.last_error.clone().unzip();
        Ok(Status {
            cursor: Some(if is_caught_up {
                head.max(progress.cursor())
            } else {
                progress.cursor()
            }),
            backlog,
            failing: Some(is_failing),
            last_error,
            last_error_at,
            next_attempt_at: progress.next_attempt_at().filter(|_| is_failing && self.is_active()),
        })
    }

    /// Also returns whether the count is exact.
    async fn count_unlisted(
        &self,
        progress: &Progress,
        trimmed: Seq,
        head: Seq,
        until: Instant,
    ) -> Result<(u64, bool)> {
        let from = progress.listed_through();
        let owes_all_after = from == progress.through() && from >= progress.queued_through;
        if self.spec.selection.is_everything() && owes_all_after && from >= trimmed {
            return Ok((head.saturating_sub(from), true));
        }
        let mut sample = self.backlog_sample.lock().await;
        if sample.of != (from, progress.through()) {
            *sample = BacklogSample { of: (from, progress.through()), reached: from, count: 0 };
        }
        while sample.reached < head && sample.count < MAX_COUNTED {
            let page = self
                .source
                .read_forward(sample.reached, PAGE_FACTS, progress.queued_through)
                .await?;
            let owed =
                page.facts.iter().filter(|fact| progress.owes_unlisted(fact.seq(), fact.subject()));
            sample.count += owed.count() as u64;
            sample.reached = page.through;
            if Instant::now() > until {
                break;
            }
        }
        if sample.reached >= head {
            return Ok((sample.count, true));
        }
        let share = (sample.reached - from).max(1) as f64 / (head - from) as f64;
        Ok(((sample.count as f64 / share).round() as u64, false))
    }
}
