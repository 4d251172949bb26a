//! One alert at work, on the node that holds its lease.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::{sync::Mutex, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{
    outages::Millis,
    stored::{AlertState, settings_key},
};
use crate::{
    broker::{Broker, roll_call::RollCall, topology::WORK_QUEUE},
    config::{AlertSpec, Trigger},
    event::{Seq, json, time},
    runtime::{
        health::{Component, Health},
        metrics::Metrics,
        outage::{LogThrottle, TaskError},
    },
    storage::{
        Store, StoreError,
        log::{
            Appender, Batch, Follower, FollowerJob, Lease, Outcome, Tail,
            index::{Index, Matches},
        },
    },
};

/// An alert that has caught up looks again after this, so that it takes many commits at once.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const DAMAGE_POLL_INTERVAL: Duration = Duration::from_secs(1);
const PAGE_ENTRIES: usize = 1024;

/// What all alerts of a log share.
pub struct Context {
    pub store: Arc<dyn Store>,
    pub tail: Arc<Tail>,
    pub index: Arc<Index>,
    pub appender: Arc<Appender>,
    pub broker: Arc<dyn Broker>,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
    /// Every event that was accepted before this time is in the log by this seq.
    pub settled: Mutex<(Millis, Seq)>,
}

fn now() -> Millis {
    time::now().as_millisecond()
}

impl Context {
    /// An event that waits in the queue is no silence, so the queue is cleared before time passes.
    async fn settle_through(&self, due: Millis) -> Result<(Millis, Seq), TaskError> {
        let mut settled = self.settled.lock().await;
        if settled.0 < due {
            let (started, Self { store, tail, broker, .. }) = (now(), self);
            RollCall { store: store.clone(), tail: tail.clone(), broker: broker.clone() }
                .wait_for(WORK_QUEUE)
                .await?;
            *settled = (started, tail.fresh_head().await?);
        }
        Ok(*settled)
    }

    fn is_accepting(&self) -> bool {
        self.health.faults().iter().all(|fault| fault.component == Component::Task)
    }
}

pub(super) struct Alert {
    context: Arc<Context>,
    pub spec: Arc<AlertSpec>,
    pub is_from_file: bool,
    pub follower: Follower<AlertState>,
}

pub(super) fn log_damage(alert: &str, error: &StoreError) {
    let cause = error.to_string();
    tracing::error!(
        alert,
        cause,
        "an alert is damaged, and does not fire: put it again, or delete it"
    );
}

#[async_trait]
impl FollowerJob<AlertState> for Alert {
    async fn check_ready(&self) -> Result<(), TaskError> {
        Ok(self.context.broker.ready().await?)
    }

    async fn follow(
        &self,
        _: &Follower<AlertState>,
        stop: &CancellationToken,
    ) -> Result<(), TaskError> {
        if self.follower.read(|progress| progress.id.is_nil()) {
            self.restore_progress().await?;
            self.follower.refresh_soon();
            stop.run_until_cancelled(sleep(POLL_INTERVAL)).await;
            return Ok(());
        }
        self.adopt_settings(self.context.tail.fresh_head().await?);
        tokio::select! {
            ended = self.read_log() => ended,
            ended = self.pass_time() => ended,
            () = self.save_regularly() => Ok(()),
            () = stop.cancelled() => Ok(()),
        }
    }
}

impl Alert {
    pub fn new(
        context: Arc<Context>,
        spec: Arc<AlertSpec>,
        lease: Arc<Lease>,
        is_from_file: bool,
    ) -> Self {
        let follower = Follower::new(context.store.clone(), lease, &AlertState::key(&spec.name));
        Self { context, spec, is_from_file, follower }
    }

    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> Result<(), TaskError> {
        let mut log_throttle = LogThrottle::default();
        while !stop.is_cancelled()
            && let Err(error @ StoreError::Damaged(_)) =
                AlertState::load(&*self.context.store, &self.spec.name).await
        {
            if log_throttle.is_due() {
                log_damage(&self.spec.name, &error);
            }
            stop.run_until_cancelled(sleep(DAMAGE_POLL_INTERVAL)).await;
        }
        self.follower.run(&*self, &stop).await
    }

    /// A PUT writes the progress and then the settings, and a DELETE removes the settings and then
    /// the progress. If the two overlap, the settings can be left alone, and such an alert would
    /// be listed and never fire. So it starts at the head, as a new one does.
    async fn restore_progress(&self) -> Result<(), StoreError> {
        let (store, name) = (&*self.context.store, &self.spec.name);
        let is_defined = async || {
            Ok::<_, StoreError>(
                self.is_from_file || store.state_value(&settings_key(name)).await?.is_some(),
            )
        };
        if is_defined().await? {
            AlertState::create_unless_intact(store, name).await?;
            if !is_defined().await? {
                store.delete_state(&AlertState::key(name)).await?;
            }
        }
        Ok(())
    }

    /// Every change first notes whether there has been an outage since the last.
    fn update<T>(&self, change: impl FnOnce(&mut AlertState) -> T) -> T {
        let is_accepting = self.context.is_accepting();
        self.follower.update_quietly(|progress| {
            progress.tracker.outages.look(now(), is_accepting);
            change(progress)
        })
    }

    fn adopt_settings(&self, head: Seq) {
        let given = &self.spec.settings;
        let subject_matter =
            json::to_string(&(&given.filter, &given.by, given.silent_for.is_some()));
        self.update(|progress| {
            if std::mem::replace(&mut progress.subject_matter, subject_matter)
                != progress.subject_matter
            {
                progress.tracker.reset(now(), &mut progress.pending);
            }
            // A restored log may be shorter.
            progress.cursor = progress.cursor.min(head);
        });
    }

    /// Returns if someone else has changed the progress.
    async fn read_log(&self) -> Result<(), TaskError> {
        let Context { tail, index, .. } = &*self.context;
        while self.append_changes().await? {
            let (cursor, head) = (self.update(|progress| progress.cursor), tail.head());
            if cursor < head {
                let page =
                    index.read_matches(&self.spec.filter, cursor + 1..=head, PAGE_ENTRIES).await?;
                self.observe(page);
            }
            if self.follower.read(|progress| progress.cursor >= head && progress.pending.is_empty())
            {
                sleep(POLL_INTERVAL).await;
            }
        }
        Ok(())
    }

    fn observe(&self, page: Matches) {
        self.update(|AlertState { cursor, tracker, pending, .. }| match page {
            Matches::Entries { entries, through } => {
                let was_full = tracker.full_at.is_some();
                entries.iter().for_each(|entry| tracker.observe(&self.spec, entry, pending));
                if !was_full && tracker.full_at.is_some() {
                    tracing::warn!(
                        alert = self.spec.name,
                        "an alert has too many keys, and ignores new ones"
                    );
                }
                *cursor = through;
            }
            Matches::Trimmed(through) | Matches::Damaged(through) => {
                tracing::warn!(
                    alert = self.spec.name,
                    from = *cursor + 1,
                    through,
                    "an alert cannot read these entries"
                );
                tracker.excuse_until(now());
                *cursor = through;
            }
        });
    }

    /// Returns false if someone else has changed the progress.
    async fn append_changes(&self) -> Result<bool, TaskError> {
        let (id, changes) = self.follower.read(|progress| (progress.id, progress.pending.clone()));
        if changes.is_empty() {
            return Ok(true);
        }
        if !self.follower.save_now().await? {
            return Ok(false);
        }
        let drafts: serde_json::Result<Vec<_>> =
            changes.iter().map(|change| change.to_draft(&self.spec.name, id)).collect();
        let mut batch = Batch::new(drafts.map_err(StoreError::from)?);
        self.context.appender.append(&mut batch).await?;
        for outcome in batch.into_outcomes() {
            match outcome {
                Outcome::Stored(_) => _ = self.context.metrics.stored.inc(),
                Outcome::Duplicate(_) | Outcome::Conflict(_) | Outcome::OriginalDamaged => {}
                Outcome::Refused(cause) | Outcome::Damaged(cause) => {
                    return Err(TaskError::Blocked(format!(
                        "the store refuses an alert's event: {cause}"
                    )));
                }
            }
        }
        self.follower.update(|progress| _ = progress.pending.drain(..changes.len()));
        Ok(true)
    }

    async fn pass_time(&self) -> Result<(), TaskError> {
        let trigger = self.spec.trigger;
        loop {
            sleep(POLL_INTERVAL).await;
            let Some(due) = self
                .update(|progress| progress.tracker.next_due(trigger))
                .filter(|due| *due <= now())
            else {
                continue;
            };
            let (time, seq) = self.context.settle_through(due).await?;
            while self.follower.read(|progress| progress.cursor < seq) {
                sleep(POLL_INTERVAL / 4).await;
            }
            self.update(|progress| {
                progress.tracker.pass_time(trigger, time, &mut progress.pending)
            });
        }
    }

    /// After a crash, all the time since the last save counts as an outage, and delays the alert.
    async fn save_regularly(&self) {
        let (Trigger::Above { window: time, .. } | Trigger::Silence(time)) = self.spec.trigger;
        loop {
            sleep((time / 10).clamp(Duration::from_secs(1), Duration::from_secs(5))).await;
            self.follower.update(|_| {});
        }
    }
}
