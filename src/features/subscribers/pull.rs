//! Lends facts to workers. Any node can serve any worker: each pull and each ack is one
//! compare-and-set of the subscriber's progress, and is retried if another node wrote first.

use std::{sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;

use super::{
    DeliveryProgress,
    attempts::Attempt,
    definition::progress_key,
    fact::Outgoing,
    progress::{Blame, Choice, Demand, LoanId, Read},
    subscriber::{PullState, Subscriber},
};
use crate::{
    config::DeliveryOrder,
    event::{Seq, json},
    features::keys::Access,
    storage::{Result, SaveOutcome, log::Checkpoint},
};

/// On a shared store, a waiting worker reloads the progress this often while facts are listed, to
/// see the acks and nacks that other nodes have taken.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A pull that has read for this long saves its progress and releases the lock, so that acks do not
/// wait for a long scan.
const MAX_READ_TIME: Duration = Duration::from_millis(500);
/// A pull waits at least this long for the subscriber's lock, even if its `wait` is shorter.
const TURN_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Pulled {
    pub loan: LoanId,
    /// Each fact comes with the number of this attempt.
    pub facts: Vec<(Arc<Outgoing>, u32)>,
}

enum Pull {
    Lent(Pulled),
    /// There is more of the log to go through.
    Unfinished,
    /// No fact can go now. If new entries could change that, the value is the seq up to which the
    /// log has been read.
    Nothing(Option<Seq>),
}

/// A finished attempt. It goes into the delivery log only after the progress has been saved.
pub(super) struct Ended {
    pub attempt: Attempt,
    pub took: Duration,
    pub blame: Option<Blame>,
}

/// One try at changing the progress.
pub(super) struct Change<'a> {
    pub subscriber: &'a Subscriber,
    pub state: PullState,
    pub ended: Vec<Ended>,
    pub must_save: bool,
    began_at: Timestamp,
}

impl Subscriber {
    /// Lends up to `limit` facts, and waits until `deadline` if there are none. The wait also ends
    /// when the node stops or the subscriber is changed. A long scan of the log ends in the same
    /// cases, and the next pull continues the scan.
    pub async fn pull(
        &self,
        limit: usize,
        ack_timeout: Duration,
        deadline: Instant,
        stopping: &CancellationToken,
        worker: &Access,
    ) -> Result<Option<Pulled>> {
        // A pull must see every entry that any node has committed, so the tail catches up first.
        let head = self.context.tail.fresh_head().await?;
        if head > 0 {
            self.context.tail.wait_past(head - 1).await;
        }
        let mut first_in_line = None;
        loop {
            let changed = self.changed.notified();
            // Other workers may each be scanning in turn.
            let turn = timeout_at(deadline.max(Instant::now() + TURN_WAIT), self.pulling.lock());
            let Some(Ok(mut guard)) = stopping.run_until_cancelled(turn).await else {
                return Ok(None);
            };
            let mut change = self.begin(guard.take()).await?;
            change.expire_loans(ack_timeout).await?;
            let pull = change.lend(limit, worker).await?;
            // These facts were chosen by a filter that is no longer the subscriber's.
            if self.replaced.is_cancelled() {
                return Ok(None);
            }
            let recheck_after = change.recheck_after(ack_timeout);
            let outcome = change.commit(&mut guard).await?;
            drop(guard);
            match pull {
                _ if outcome == SaveOutcome::Conflict => continue,
                Pull::Lent(pulled) => return Ok(Some(pulled)),
                _ if Instant::now() >= deadline || stopping.is_cancelled() => return Ok(None),
                Pull::Unfinished => continue,
                Pull::Nothing(_) if first_in_line.is_none() => {
                    tokio::select! {
                        place = self.waiting_workers.lock() => first_in_line = Some(place),
                        () = self.wait_ends(deadline, stopping) => {}
                    }
                }
                Pull::Nothing(read_through) => {
                    let new_entry = read_through.map(|seq| self.source.reader.wait_past(seq));
                    tokio::select! {
                        () = changed => {}
                        Some(()) = OptionFuture::from(recheck_after.map(sleep)) => {}
                        Some(()) = OptionFuture::from(new_entry) => {}
                        () = self.wait_ends(deadline, stopping) => {}
                    }
                }
            }
        }
    }

    async fn wait_ends(&self, deadline: Instant, stopping: &CancellationToken) {
        let _ = timeout_at(deadline, stopping.run_until_cancelled(self.replaced.cancelled())).await;
    }

    /// Starts a change from the latest stored progress. The caller takes `known` out of
    /// `self.pulling`, and only `commit` puts the state back, so a change that fails or is dropped
    /// halfway leaves no half-changed state in memory.
    pub(super) async fn begin(&self, known: Option<PullState>) -> Result<Change<'_>> {
        let mut state = known.unwrap_or_else(|| PullState {
            checkpoint: Checkpoint::new(self.context.store.clone(), &progress_key(self.id())),
            progress: DeliveryProgress::default(),
            again_from: Some(0),
        });
        if let Some(theirs) = state.checkpoint.refresh().await? {
            (state.progress, state.again_from) = (theirs, Some(0));
        }
        if self.take_news() {
            state.again_from = Some(0);
        }
        state.progress.set_order(self.spec.order());
        state.progress.adopt_spacing(None, Timestamp::now());
        state.progress.retry_if_asked(self.definition.retry_asked_at, Timestamp::now());
        Ok(Change {
            subscriber: self,
            state,
            ended: Vec::new(),
            must_save: false,
            began_at: Timestamp::now(),
        })
    }
}

impl Change<'_> {
    /// How long a waiting worker may sleep if no entry, ack or change on this node wakes it. Until
    /// then no pause ends and no loan expires.
    fn recheck_after(&self, ack_timeout: Duration) -> Option<Duration> {
        let progress = &self.state.progress;
        let is_owed = progress.has_listed();
        if is_owed && self.subscriber.context.store.is_shared() {
            return Some(POLL_INTERVAL);
        }
        let now = Timestamp::now();
        let expiries = progress.expiries(ack_timeout).map(|(_, at)| at);
        let next_attempt = progress.next_attempt_at().filter(|at| *at > self.began_at);
        let due = expiries.chain(next_attempt).min()?;
        Some(due.duration_since(now).try_into().unwrap_or_default())
    }

    /// Saves the change if that is needed, and puts the state back into `place`.
    pub async fn commit(mut self, place: &mut Option<PullState>) -> Result<SaveOutcome> {
        let PullState { checkpoint, progress, again_from } = &mut self.state;
        progress.drop_facts_from_memory();
        if self.must_save
            && let Some(theirs) = checkpoint.save(json::to_string(progress)).await?
        {
            (*progress, *again_from) = (theirs, Some(0));
            *place = Some(self.state);
            return Ok(SaveOutcome::Conflict);
        }
        if !self.ended.is_empty() {
            self.subscriber.watch_if_troubled(progress);
        }
        for Ended { attempt, took, blame } in self.ended {
            self.subscriber.record(attempt, took, blame);
        }
        *place = Some(self.state);
        Ok(SaveOutcome::Saved)
    }

    async fn lend(&mut self, limit: usize, worker: &Access) -> Result<Pull> {
        let (subscriber, started) = (self.subscriber, Instant::now());
        let PullState { progress, again_from, .. } = &mut self.state;
        let max_loans = match subscriber.spec.order() {
            DeliveryOrder::Log => 1,
            _ => subscriber.spec.settings.concurrency.unwrap_or(usize::MAX),
        };
        if !progress.exists || progress.pulled_at.len() >= max_loans {
            return Ok(Pull::Nothing(None));
        }

        let mut read_through = None;
        while started.elapsed() < MAX_READ_TIME {
            let demand = Demand {
                batch: limit,
                has_room: true,
                reads_ahead: false,
                again_from: *again_from,
            };
            match progress.next_read(demand) {
                Some(Read::Forward { after, .. }) if after >= subscriber.context.tail.head() => {
                    read_through = Some(after);
                    break;
                }
                Some(read) => {
                    let fetched = subscriber.source.fetch(read, worker).await?;
                    subscriber.apply(progress, fetched, limit, again_from, worker);
                }
                None => break,
            }
        }

        loop {
            let ids = progress.next_batch(limit, Choice::Oldest, Timestamp::now());
            if ids.is_empty() {
                let is_unfinished = started.elapsed() >= MAX_READ_TIME;
                self.must_save |= is_unfinished;
                return Ok(if is_unfinished {
                    Pull::Unfinished
                } else {
                    Pull::Nothing(read_through)
                });
            }
            // The cached facts are dropped first, because waiting for memory while holding some
            // could deadlock.
            if !ids.iter().all(|id| progress.is_in_memory(*id)) {
                progress.drop_facts_from_memory();
                if let Some(read) = progress.read_for(&ids) {
                    let fetched = subscriber.source.fetch(read, worker).await?;
                    subscriber.apply(progress, fetched, limit, again_from, worker);
                }
            }
            let ids = progress.next_batch(limit, Choice::Oldest, Timestamp::now());
            if let Some(batch) = progress.lend(&ids) {
                progress.pulled_at.insert(batch.loan, Timestamp::now());
                self.must_save = true;
                let attempts = ids.iter().map(|id| progress.attempt(*id));
                let facts = batch.facts.into_iter().zip(attempts).collect();
                return Ok(Pull::Lent(Pulled { loan: batch.loan, facts }));
            }
        }
    }
}
