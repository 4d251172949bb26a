//! Sends a webhook its facts, on the node that holds its lease.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, Fuse, FusedFuture, OptionFuture},
    stream::FuturesUnordered,
};
use jiff::Timestamp;
use secrecy::ExposeSecret;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::Instrument;

use super::{
    DeliveryProgress,
    attempts::Attempt,
    progress::{Batch, Blame, Choice, Demand, FactId, Failure, Fetched, Read},
    subscriber::{Origin, Subscriber},
    webhook::{Connection, Reply, Webhook},
};
use crate::{
    config::{HandlerSpec, WebhookSpec, signing_key},
    event::Seq,
    features::keys::Access,
    runtime::outage::{LogThrottle, TaskError},
    storage::{
        Result, StoreError,
        log::{Follower, FollowerJob},
    },
};

/// While the log grows and no entry matches, a webhook advances its stored cursor this often. The
/// interval bounds how much of the log is searched again after a crash.
const CURSOR_INTERVAL: Duration = Duration::from_mins(10);
const GONE: u16 = 410;
const MIN_PAUSE: Duration = Duration::from_millis(5);

#[async_trait]
impl FollowerJob<DeliveryProgress> for Subscriber {
    async fn check_ready(&self) -> Result<(), TaskError> {
        Ok(())
    }

    async fn follow(
        &self,
        follower: &Follower<DeliveryProgress>,
        stop: &CancellationToken,
    ) -> Result<(), TaskError> {
        match &self.spec.handler {
            HandlerSpec::Webhook(webhook)
                if self.is_active() && follower.read(|progress| progress.exists) =>
            {
                Ok(Pusher::new(self, &self.webhook(webhook)).run(stop).await?)
            }
            _ => {
                stop.cancelled().await;
                Ok(())
            }
        }
    }
}

impl Subscriber {
    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> Result<(), TaskError> {
        self.follower.run(&*self, &stop).await
    }

    pub(super) fn webhook<'a>(&'a self, spec: &'a WebhookSpec) -> Webhook<'a> {
        let settings = &self.spec.settings;
        let current =
            settings.secret.as_ref().map(|secret| (secret.expose_secret(), Timestamp::MAX));
        let previous = self
            .definition
            .previous_secret
            .as_ref()
            .map(|(secret, until)| (secret.as_str(), *until));
        let keys = current.into_iter().chain(previous);
        Webhook {
            spec,
            clients: &self.context.clients,
            is_from_file: self.origin == Origin::File,
            signing_keys: keys
                .filter_map(|(secret, until)| Some((signing_key(secret).ok()?, until)))
                .collect(),
        }
    }
}

struct Pusher<'a> {
    subscriber: &'a Subscriber,
    webhook: &'a Webhook<'a>,
    requests: FuturesUnordered<BoxFuture<'a, Sent>>,
    /// At most one read is in flight beside the requests. The read is a separate task because it
    /// holds permits that all readers share. A plain future would not be polled during `settle`,
    /// which may wait for such a permit, and the two could deadlock.
    reading: Fuse<AbortOnDropHandle<Result<Fetched>>>,
    /// The tail's count of erasures when the read in `reading` began.
    erasures: u64,
    again_from: Option<u64>,
    outage: Outage,
    outage_log: LogThrottle,
}

/// Tracks the failures since the receiver last accepted or explicitly rejected a request.
#[derive(Default)]
struct Outage {
    first: Option<FactId>,
    /// Whether more than one fact has failed, which suggests that the receiver is down. Only one
    /// request at a time is then sent, as a probe.
    is_probing: bool,
    /// The number of failed probes whose facts had not been tried before. Only such probes say
    /// anything new about the receiver, so only they lengthen the pause for all facts.
    failed_probes: u32,
}

struct Sent {
    batch: Batch,
    was_probe: bool,
    took: Duration,
    reply: Reply,
}

impl<'a> Pusher<'a> {
    fn new(subscriber: &'a Subscriber, webhook: &'a Webhook<'a>) -> Self {
        // Any node makes these same changes when it starts to push, so they need no save.
        subscriber.follower.touch_cache(|progress| {
            progress.cancel_loans();
            progress.set_order(subscriber.spec.order());
            progress.retry_if_asked(subscriber.definition.retry_asked_at, Timestamp::now());
            progress.adopt_spacing(webhook.spec.spacing, Timestamp::now());
            progress.trouble.resume(Timestamp::now());
            subscriber.watch_if_troubled(progress);
        });
        let (requests, outage, outage_log) = Default::default();
        Self {
            subscriber,
            webhook,
            requests,
            reading: Fuse::terminated(),
            erasures: 0,
            again_from: Some(0),
            outage,
            outage_log,
        }
    }

    /// Sends facts until `stop`, and then finishes the requests in flight, until the drain
    /// deadline.
    async fn run(&mut self, stop: &CancellationToken) -> Result<()> {
        let Subscriber { follower, source, changed, context, .. } = self.subscriber;
        while !stop.is_cancelled() {
            let woken = changed.notified();
            if self.reading.is_terminated() && self.subscriber.take_news() {
                self.again_from = Some(0);
            }
            let unread = self.start_requests();
            if self.requests.is_empty() && !unread.is_empty() {
                // A subscriber that holds no memory gets room for its next fact the soonest.
                follower.touch_cache(DeliveryProgress::drop_facts_from_memory);
            }
            let forward = self.start_read(unread);
            let next_attempt = self.pause_before_next_attempt();
            if self.requests.is_empty() && self.reading.is_terminated() {
                follower.touch_cache(DeliveryProgress::drop_facts_from_memory);
            }
            let new_entries = forward
                .as_ref()
                .map(|(after, _)| timeout(CURSOR_INTERVAL, source.reader.wait_past(*after)));
            tokio::select! {
                Some(sent) = self.requests.next() => {
                    let has_failed = sent.reply.failure.is_some();
                    self.settle(sent).await?;
                    // Any failure may be the one that gets the webhook disabled.
                    if has_failed {
                        context.troubled.add(&self.subscriber.spec.name);
                    }
                }
                fetched = &mut self.reading, if !self.reading.is_terminated() => {
                    self.apply(fetched.map_err(|error| StoreError::Unavailable(error.to_string()))??);
                }
                Some(_) = OptionFuture::from(new_entries) => {
                    let unread = forward.filter(|(after, _)| *after < context.tail.head());
                    unread.into_iter().for_each(|(_, read)| self.read(read));
                }
                Some(()) = OptionFuture::from(next_attempt.map(sleep)) => {}
                () = woken => {}
                () = stop.cancelled() => {}
            }
        }
        // The cursor passes the unwanted entries now, because the next settings may have a wider
        // filter, which must not apply to older entries.
        let through = follower.read(DeliveryProgress::through);
        let unwanted_through =
            source.reader.skip(through).min(self.subscriber.skip_limit.load(Relaxed));
        if unwanted_through > through {
            follower.update_quietly(|progress| progress.skip_unwanted(through, unwanted_through));
        }
        while let Some(Some(sent)) = context.overdue.run_until_cancelled(self.requests.next()).await
        {
            self.settle(sent).await?;
        }
        Ok(())
    }

    fn has_room(&self) -> bool {
        let concurrency =
            if self.outage.is_probing { 1 } else { self.subscriber.spec.concurrency() };
        self.requests.len() < concurrency && !self.subscriber.is_gone.load(Relaxed)
    }

    /// Starts as many requests as there is room for. Returns the facts that could go next but are
    /// not in memory.
    fn start_requests(&mut self) -> Vec<FactId> {
        let (follower, webhook, was_probe) =
            (&self.subscriber.follower, self.webhook, self.outage.is_probing);
        let choice = if was_probe { Choice::TakingTurns } else { Choice::Oldest };
        while self.has_room() {
            let ids = follower
                .read(|progress| progress.next_batch(webhook.spec.batch, choice, Timestamp::now()));
            if ids.is_empty() {
                break;
            }
            let Some(batch) = follower.update_quietly(|progress| progress.lend(&ids)) else {
                return ids;
            };
            if let Some(spacing) = webhook.spec.spacing {
                follower
                    .update_quietly(|progress| progress.keep_spacing(spacing, Timestamp::now()));
            }
            let tail = &self.subscriber.context.tail;
            let connection = if batch.is_first_attempt { Connection::Any } else { Connection::New };
            let erasures = tail.erasures();
            self.requests.push(Box::pin(async move {
                let started = Instant::now();
                let mut reply = webhook.post(&batch.facts, connection).await;
                // The answer may quote a fact that has been erased meanwhile.
                if let Some(failure) =
                    reply.failure.as_mut().filter(|_| tail.erasures() != erasures)
                {
                    failure.quote = None;
                }
                Sent { batch, was_probe, took: started.elapsed(), reply }
            }));
        }
        Vec::new()
    }

    /// Starts the next read, unless a read is in flight. A forward read is not started but
    /// returned, with the seq that it continues after, because the caller must first wait for new
    /// entries.
    fn start_read(&mut self, unread: Vec<FactId>) -> Option<(Seq, Read)> {
        if !self.reading.is_terminated() {
            return None;
        }
        let follower = &self.subscriber.follower;
        let demand = Demand {
            batch: self.webhook.spec.batch,
            has_room: self.has_room(),
            reads_ahead: true,
            again_from: self.again_from,
        };
        let read = if unread.is_empty() {
            follower.read(|progress| progress.next_read(demand))?
        } else {
            follower.touch_cache(|progress| progress.read_for(&unread))?
        };
        match read {
            Read::Forward { after, .. } => return Some((after, read)),
            _ => self.read(read),
        }
        None
    }

    fn read(&mut self, read: Read) {
        let source = self.subscriber.source.clone();
        let fetch = async move { source.fetch(read, &Access::default()).await };
        self.erasures = self.subscriber.context.tail.erasures();
        self.reading = AbortOnDropHandle::new(tokio::spawn(fetch.in_current_span())).fuse();
    }

    /// Applies a finished read. A read that began before an erasure may contain erased data, so it
    /// is discarded, and the main loop reads again.
    fn apply(&mut self, fetched: Fetched) {
        let Self { subscriber, webhook, again_from, erasures, .. } = self;
        if *erasures != subscriber.context.tail.erasures() {
            return;
        }
        let is_news = !matches!(&fetched, Fetched::Again { facts, .. } if facts.is_empty());
        let apply = |progress: &mut DeliveryProgress| {
            subscriber.apply(progress, fetched, webhook.spec.batch, again_from, &Access::default());
        };
        if is_news {
            subscriber.follower.update_quietly(apply)
        } else {
            subscriber.follower.touch_cache(apply)
        }
    }

    /// Returns the time until the next attempt is due, or `None` if the next request waits for
    /// something other than a timer, such as a read or a free slot.
    fn pause_before_next_attempt(&self) -> Option<Duration> {
        let at = self
            .has_room()
            .then(|| self.subscriber.follower.read(DeliveryProgress::next_attempt_at))??;
        let pause = at.duration_since(Timestamp::now()).try_into().ok();
        // The attempt may have become due since `start_requests` ran.
        pause.or((self.reading.is_terminated()).then_some(MIN_PAUSE))
    }

    async fn settle(&mut self, Sent { batch, was_probe, took, reply }: Sent) -> Result<()> {
        let (subscriber, now) = (self.subscriber, Timestamp::now());
        let Subscriber { follower, spec, .. } = subscriber;
        let Batch { loan, first, facts, is_first_attempt } = batch;
        let seqs: Vec<_> = facts.into_iter().map(|fact| fact.seq).collect();
        let seq = seqs.first().copied();
        let attempt = Attempt::new(seqs, took, reply.status, reply.failure.as_ref());
        subscriber.record(attempt, took, reply.failure.as_ref().map(|failure| failure.blame));
        let Some(failure) = reply.failure else {
            self.outage = Outage::default();
            if first.position().is_some() {
                let lent = follower.read(|progress| progress.lent(loan));
                subscriber.source.forget(lent.into_iter().map(|(id, _)| id).collect()).await?;
            }
            follower.update(|progress| {
                progress.finish(loan);
                progress.trouble.note_success(now);
                subscriber.watch_if_troubled(progress);
            });
            return Ok(());
        };

        subscriber.is_gone.fetch_or(reply.status == Some(GONE), Relaxed);
        if matches!(failure.blame, Blame::Receiver | Blame::Unclear) {
            let pause = self.outage.count(first, was_probe && is_first_attempt);
            follower.update(|progress| {
                progress.paused_until = progress.paused_until.max(now.checked_add(pause).ok())
            });
        } else if reply.status.is_some() {
            self.outage = Outage::default();
        }
        match follower.update(|progress| progress.fail(loan, &failure, subscriber.limits(), now)) {
            Some(parking) => {
                subscriber.park(first, &parking, None).await?;
                follower.update(|progress| progress.finish(loan));
            }
            None if failure.blame != Blame::Receiver => {
                tracing::warn!(
                    subscriber = spec.name,
                    seq,
                    error = failure.cause,
                    "will be retried"
                );
            }
            None if self.outage_log.is_due() || tracing::enabled!(tracing::Level::DEBUG) => {
                tracing::warn!(
                    subscriber = spec.name,
                    cause = failure.cause,
                    "a subscriber is waiting for its receiver"
                );
            }
            None => {}
        }
        Ok(())
    }
}

/// Frees the cached facts, so that a subscriber that another node has taken over holds none of this
/// node's memory.
impl Drop for Pusher<'_> {
    fn drop(&mut self) {
        self.subscriber.follower.touch_cache(DeliveryProgress::drop_facts_from_memory);
    }
}

impl Outage {
    /// Counts a failure, and returns for how long no request should be made.
    fn count(&mut self, fact: FactId, is_new_probe: bool) -> Duration {
        self.is_probing |= *self.first.get_or_insert(fact) != fact;
        self.failed_probes += u32::from(is_new_probe);
        if self.failed_probes == 0 {
            Duration::ZERO
        } else {
            Failure::pause_after(self.failed_probes)
        }
    }
}
