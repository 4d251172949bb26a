//! Appends an event for each change in a subscriber's trouble, and disables the webhooks that are gone
//! or have failed for too long. Only subscribers with trouble are looked at.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::{sync::Notify, time::sleep};
use uuid::Uuid;

use super::{
    DeliveryProgress, Subscribers,
    definition::{Definition, change_progress, load_each_progress},
    progress::{Notice, Trouble},
    subscriber::{Origin, Subscriber},
};
use crate::{
    config::HandlerSpec,
    event::{Classification, Draft, SUBSCRIBER_TYPE, time},
    runtime::outage::TaskError,
    storage::{Result, StoreError},
};

const INTERVAL: Duration = Duration::from_millis(500);

/// The names of the subscribers that this node has to look at.
#[derive(Default)]
pub struct Troubled {
    names: Mutex<HashSet<String>>,
    has_grown: Notify,
}

impl Troubled {
    pub(super) fn add(&self, name: &str) {
        if self.names.lock().insert(name.into()) {
            self.has_grown.notify_one();
        }
    }
}

#[derive(Serialize)]
struct Payload<'a> {
    name: &'a str,
    state: &'static str,
    since: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    count: Option<u64>,
}

/// Also returns whether any fact is failing.
fn trouble_of(progress: &DeliveryProgress) -> (Trouble, bool) {
    (progress.trouble.clone(), progress.is_failing())
}

impl Subscribers {
    pub async fn report_trouble(self: Arc<Self>) -> Result<(), TaskError> {
        let troubled = &self.context.troubled;
        loop {
            while troubled.names.lock().is_empty() {
                troubled.has_grown.notified().await;
            }
            let names = std::mem::take(&mut *troubled.names.lock());
            if let Err(error) = self.look_at(&names).await {
                troubled.names.lock().extend(names);
                return Err(error);
            }
            sleep(INTERVAL).await;
        }
    }

    async fn look_at(&self, names: &HashSet<String>) -> Result<(), TaskError> {
        let (pushed_here, mut others): (Vec<_>, Vec<_>) =
            names.iter().filter_map(|name| self.get(name)).partition(|one| one.is_pushing());
        for subscriber in pushed_here {
            let (trouble, is_failing) = subscriber.follower.read(trouble_of);
            if let Some(reason) = subscriber.reason_to_disable(&trouble, is_failing) {
                self.disable(&subscriber, reason).await?;
                others.extend(self.get(&subscriber.spec.name));
            } else {
                subscriber.announce(trouble, is_failing).await?;
            }
        }
        // An active webhook is looked at by the node that pushes it.
        let is_pushed = |one: &Arc<Subscriber>| one.spec.is_webhook() && one.is_active();
        let others = Vec::from_iter(others.into_iter().filter(|one| !is_pushed(one)));
        let ids = Vec::from_iter(others.iter().map(|subscriber| subscriber.id()));
        let stored = match load_each_progress(&*self.context.store, &ids).await {
            Err(StoreError::Damaged(_)) => return Ok(()),
            stored => stored?,
        };
        for subscriber in others {
            if let Some(Ok(progress)) = stored.get(&subscriber.id())
                && progress.exists
            {
                let (trouble, is_failing) = trouble_of(progress);
                subscriber.announce(trouble, is_failing && subscriber.is_active()).await?;
            }
        }
        Ok(())
    }

    /// Nothing changes if someone has changed the settings meanwhile.
    async fn disable(&self, subscriber: &Subscriber, reason: String) -> Result<()> {
        let (store, name) = (&*self.context.store, &subscriber.spec.name);
        let save = async {
            let stored = Definition::load(store, name).await?;
            let Some((mut definition, version)) =
                stored.filter(|(stored, _)| *stored == subscriber.definition)
            else {
                return Ok(());
            };
            tracing::warn!(subscriber = name, reason, "a webhook is disabled");
            definition.disabled = Some((reason, time::now()));
            if subscriber.origin == Origin::Api {
                definition.settings.insert("enabled".into(), false.into());
            }
            definition.save(store, name, Some(version)).await.map(drop)
        };
        self.registry.change(self, name, save).await
    }
}

impl Subscriber {
    fn reason_to_disable(&self, trouble: &Trouble, is_failing: bool) -> Option<String> {
        let HandlerSpec::Webhook(webhook) = &self.spec.handler else { return None };
        if self.is_gone.load(Relaxed) {
            return Some("the receiver answered 410 Gone".into());
        }
        let failed_for = trouble.failed_for(is_failing, Timestamp::now());
        let limit = webhook.disable_after.filter(|limit| failed_for >= *limit)?;
        Some(format!("it has failed for {} with no success", humantime::format_duration(limit)))
    }

    /// Appends the next notice that is due, and has the subscriber looked at again if need be.
    async fn announce(&self, trouble: Trouble, is_failing: bool) -> Result<(), TaskError> {
        let (disabled_at, now) =
            (self.definition.disabled.as_ref().map(|(_, at)| *at), time::now());
        let notice = trouble.next_notice(is_failing, disabled_at, now);
        if notice.is_some() || trouble.needs_watching(|| is_failing) {
            self.context.troubled.add(&self.spec.name);
        }
        let Some(notice) = notice else { return Ok(()) };
        let drafts = Vec::from_iter(self.draft_of(notice, now).map_err(StoreError::from)?);
        self.context.metrics.stored.inc_by(self.context.appender.append_own(drafts).await?);
        let note = |progress: &mut DeliveryProgress| {
            progress.trouble.note_announced(notice, now);
            true
        };
        if self.is_pushing() {
            self.follower.update(note);
        } else {
            change_progress(self.context.store.clone(), self.id(), note).await?;
        }
        Ok(())
    }

    fn draft_of(&self, notice: Notice, now: Timestamp) -> serde_json::Result<Option<Draft>> {
        let (state, since, count) = match notice {
            Notice::Failing { since } => ("failing", since, None),
            Notice::Recovered { since } => ("recovered", since, None),
            Notice::Disabled { is_announced: false, .. } => return Ok(None),
            Notice::Disabled { since, .. } => ("disabled", since, None),
            Notice::Parked { since, count, .. } => ("parked", since, Some(count)),
        };
        let (name, id) =
            (&self.spec.name, Uuid::new_v5(&self.id(), format!("{state}:{since}").as_bytes()));
        let mut draft =
            Draft::own(id, now, SUBSCRIBER_TYPE, &Payload { name, state, since, count })?;
        let processed = &mut draft.entry.processed;
        if !matches!(notice, Notice::Recovered { .. }) {
            processed.classification = Classification::Critical;
        }
        processed.tags.push(state.into());
        processed.subject = Some(name.as_str().into());
        Ok(Some(draft))
    }
}
