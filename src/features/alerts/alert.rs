//! Runs one alert, on the node that holds the alert's lease.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::OptionFuture;
use tokio::{
    sync::{Mutex, watch},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    Uptime,
    outages::{Intake, Millis},
    stored::{AlertState, settings_key},
    uptime::{MAX_SAVE_INTERVAL, now},
};
use crate::{
    broker::{Broker, roll_call::RollCall, topology::WORK_QUEUE},
    config::{AlertSpec, Trigger},
    event::{Seq, json},
    runtime::{
        metrics::Metrics,
        outage::{LogThrottle, TaskError},
    },
    storage::{
        SaveOutcome, Store, StoreError,
        log::{Appender, Follower, FollowerJob, Lease, LogRead, Reader, Readers, Tail},
    },
};

/// An alert that has caught up with the log sleeps this long, so that its next read covers many
/// commits.
const BATCH_PAUSE: Duration = Duration::from_millis(100);
/// While the log grows and no entry matches, an alert advances its stored cursor this often.
/// Retention can pass a cursor after five minutes by default. If it did, an alert that restarted
/// after a crash would treat the trimmed range as an outage, and fire late.
const CURSOR_INTERVAL: Duration = Duration::from_mins(2);
const DAMAGE_POLL_INTERVAL: Duration = Duration::from_secs(1);
const PAGE_ENTRIES: usize = 1024;

/// All the alerts of a stream share this context.
pub struct Context {
    pub store: Arc<dyn Store>,
    pub tail: Arc<Tail>,
    pub readers: Readers,
    pub appender: Arc<Appender>,
    pub broker: Arc<dyn Broker>,
    pub uptime: Arc<Uptime>,
    pub metrics: Arc<Metrics>,
    /// The result of the latest roll call, as `(time, seq)`: every event that was accepted before
    /// `time` is in the log at or below `seq`.
    pub settled: Mutex<(Millis, Seq)>,
}

impl Context {
    /// Returns `settled`, after running a new roll call on the work queue if its time is before
    /// `due`. Without that wait, a key whose events are still queued would appear silent.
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
}

/// Where an alert's settings come from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    File,
    Api,
}

pub(super) struct Alert {
    context: Arc<Context>,
    pub spec: Arc<AlertSpec>,
    pub origin: Origin,
    pub follower: Follower<AlertState>,
    pub reader: Arc<Reader>,
    lease: Arc<Lease>,
    /// This signal is sent whenever the tracker's keys may have changed, since that can move the
    /// next deadline or add pending changes.
    keys_changed: watch::Sender<()>,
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
            stop.run_until_cancelled(sleep(BATCH_PAUSE)).await;
            return Ok(());
        }
        let last_node = self.context.uptime.load(self.lease.name()).await?;
        self.follower.update_quietly(|progress| {
            progress.tracker.outages.extend(&last_node);
            // No node has run this alert since that record ended, so the time until now counts as
            // an outage.
            progress.tracker.outages.look(now(), Intake::Accepting);
        });
        self.adopt_settings(self.context.tail.fresh_head().await?);
        tokio::select! {
            ended = self.read_log() => ended,
            ended = self.pass_time() => ended,
            () = self.save_changes() => Ok(()),
            () = stop.cancelled() => {
                self.update(|progress| progress.cursor = self.reader.skip(progress.cursor));
                Ok(())
            }
        }
    }
}

impl Alert {
    pub fn new(
        context: Arc<Context>,
        spec: Arc<AlertSpec>,
        lease: Arc<Lease>,
        origin: Origin,
    ) -> Self {
        let follower =
            Follower::new(context.store.clone(), lease.clone(), &AlertState::key(&spec.name));
        let (reader, keys_changed) =
            (context.readers.reader(spec.filter.clone()), Default::default());
        Self { context, spec, origin, follower, reader, lease, keys_changed }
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

    /// Recreates the missing progress of an alert that is still defined, at the head of the log.
    ///
    /// A PUT writes the progress and then the settings, and a DELETE removes the settings and then
    /// the progress. If the two overlap, the settings can be left without progress, and the alert
    /// would be listed but never fire.
    async fn restore_progress(&self) -> Result<(), StoreError> {
        let (store, name) = (&*self.context.store, &self.spec.name);
        let is_defined = async || {
            Ok::<_, StoreError>(
                self.origin == Origin::File
                    || store.state_value(&settings_key(name)).await?.is_some(),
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

    /// Applies `change` to the state, after adding the node's latest outages to the tracker, so
    /// that `change` computes deadlines with those outages.
    fn update<T>(&self, change: impl FnOnce(&mut AlertState) -> T) -> T {
        let uptime = self.context.uptime.current();
        self.follower.update_quietly(|progress| {
            progress.tracker.outages.extend(&uptime);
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
            // A log that was restored from a backup may end before the cursor.
            progress.cursor = progress.cursor.min(head);
        });
    }

    /// Feeds new entries to the tracker, and appends the resulting changes to the log. It returns
    /// `Ok` only when another writer has changed the stored progress.
    async fn read_log(&self) -> Result<(), TaskError> {
        let tail = &self.context.tail;
        while self.append_changes().await? == SaveOutcome::Saved {
            let (cursor, head) = (self.follower.read(|progress| progress.cursor), tail.head());
            if cursor < head {
                let erasures = tail.erasures();
                let page = self.reader.read(cursor + 1..=head, PAGE_ENTRIES).await?;
                // If an erasure ran during the read, the page may hold erased content. The page is
                // then dropped, and read again.
                if erasures == tail.erasures() {
                    self.observe(cursor, page);
                }
            }
            let mut keys_changed = self.keys_changed.subscribe();
            let (cursor, is_all_appended) =
                self.follower.read(|progress| (progress.cursor, progress.pending.is_empty()));
            if cursor >= head && is_all_appended {
                sleep(BATCH_PAUSE).await;
                tokio::select! {
                    _ = timeout(CURSOR_INTERVAL, self.reader.wait_past(cursor)) => {}
                    _ = keys_changed.changed() => {}
                }
            }
        }
        Ok(())
    }

    /// Feeds `page`, which starts just after the seq `after`, to the tracker.
    ///
    /// An erasure's save can replace the state with an older version at any await. So this method
    /// ignores the page unless the cursor is still at `after`. For the same reason,
    /// `append_changes` and `pass_time` check the state again before they change it.
    fn observe(&self, after: Seq, page: LogRead) {
        if !matches!(&page, LogRead::Entries { entries, .. } if entries.is_empty()) {
            self.keys_changed.send_replace(());
        }
        self.update(|AlertState { cursor, tracker, pending, .. }| match page {
            _ if *cursor != after => {}
            LogRead::Entries { entries, through } => {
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
            LogRead::Trimmed(through) | LogRead::Damaged(through) => {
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

    async fn append_changes(&self) -> Result<SaveOutcome, TaskError> {
        let (id, changes) = self.follower.read(|progress| (progress.id, progress.pending.clone()));
        if changes.is_empty() {
            return Ok(SaveOutcome::Saved);
        }
        if self.follower.save_now().await? == SaveOutcome::Conflict {
            return Ok(SaveOutcome::Conflict);
        }
        let drafts: serde_json::Result<Vec<_>> =
            changes.iter().map(|change| change.to_draft(&self.spec, id)).collect();
        let stored = self.context.appender.append_own(drafts.map_err(StoreError::from)?).await?;
        self.context.metrics.stored.inc_by(stored);
        self.follower.update(|progress| {
            if progress.pending.starts_with(&changes) {
                progress.pending.drain(..changes.len());
            }
        });
        Ok(SaveOutcome::Saved)
    }

    /// Makes the changes that need no new event: a silent key fires, or a key whose count has
    /// stayed low resolves.
    async fn pass_time(&self) -> Result<(), TaskError> {
        let (trigger, mut keys_changed) = (self.spec.trigger, self.keys_changed.subscribe());
        loop {
            // The pause limits how often all keys are scanned while entries keep arriving.
            sleep(BATCH_PAUSE).await;
            keys_changed.mark_unchanged();
            let uptime = self.context.uptime.current();
            let due = self.follower.touch_cache(|progress| {
                progress.tracker.outages.extend(&uptime);
                progress.tracker.next_due(trigger)
            });
            let Some(due) = due.filter(|due| *due <= now()) else {
                tokio::select! {
                    _ = keys_changed.changed() => {}
                    Some(waited) = OptionFuture::from(due.map(|due| self.wait_until(due))) => waited?,
                }
                continue;
            };
            let (time, seq) = self.context.settle_through(due).await?;
            while self.reader.skip(self.follower.read(|progress| progress.cursor)) < seq {
                sleep(BATCH_PAUSE / 4).await;
            }
            self.update(|progress| {
                if self.reader.skip(progress.cursor) >= seq {
                    progress.tracker.pass_time(trigger, time, &mut progress.pending);
                }
            });
            self.keys_changed.send_replace(());
        }
    }

    /// Sleeps until `due`, and saves the uptime record regularly meanwhile. After a crash, the time
    /// since the last save counts as an outage, so frequent saves keep the alert's delay short.
    async fn wait_until(&self, due: Millis) -> Result<(), TaskError> {
        while let Ok(left @ 1..) = u64::try_from(due - now()) {
            self.context.uptime.save(self.lease.name(), self.save_interval() / 2).await?;
            sleep(self.save_interval().min(Duration::from_millis(left))).await;
        }
        Ok(())
    }

    /// Saves the state soon after the alert starts, and soon after its keys change.
    async fn save_changes(&self) {
        let mut keys_changed = self.keys_changed.subscribe();
        loop {
            sleep(self.save_interval()).await;
            keys_changed.mark_unchanged();
            self.follower.update(|_| {});
            let _ = keys_changed.changed().await;
        }
    }

    fn save_interval(&self) -> Duration {
        let (Trigger::Above { window: time, .. } | Trigger::Silence(time)) = self.spec.trigger;
        (time / 10).clamp(Duration::from_secs(1), MAX_SAVE_INTERVAL)
    }
}
