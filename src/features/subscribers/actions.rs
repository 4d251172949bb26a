//! The actions on a subscriber: put, delete, seek, resend and skip. Each action is a write to the
//! store, so any node may perform it.

use std::sync::Arc;

use actix_web::http::StatusCode;
use aws_lc_rs::rand;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value};

use super::{
    DeliveryProgress, Subscribers,
    definition::{DEFINITION_PREFIX, Definition, change_progress, progress_key},
    migration,
    progress::{Demand, FactId, Read},
    registry::own_lease,
    subscriber::Subscriber,
};
use crate::{
    config::{HandlerSpec, SubscriberSpec, plain_name},
    event::{Refusal, Seq, json},
    features::{
        dead_letters::{Parking, Reason},
        keys::Access,
    },
    http::Problem,
    storage::{
        Result, SaveOutcome, StoreError,
        lists::{Admission, ListKind, Positions},
        log::{Checkpoint, retention::Hold},
        state,
    },
};

const MAX_SUBSCRIBERS: usize = 10_000;
/// The API does not show these settings again, so an update that omits a setting keeps its value.
const HIDDEN_SETTINGS: [&str; 3] = ["url", "headers", "secret"];

pub(super) struct Stored {
    pub subscriber: Arc<Subscriber>,
    pub is_new: bool,
    /// The signing secret, if this request generated it.
    pub secret: Option<String>,
}

pub(super) fn conflict(detail: &str) -> Problem {
    Problem::new(StatusCode::CONFLICT, detail)
}

pub(super) fn no_subscriber() -> Problem {
    Problem::not_found("there is no such subscriber")
}

impl Subscribers {
    /// Finds a subscriber that follows the log. An unknown name is looked up in the store, since
    /// another node may have just created the subscriber.
    pub(super) async fn find(&self, name: &str) -> Result<Arc<Subscriber>, Problem> {
        if self.in_file.get(name).is_some_and(|spec| spec.has_queue()) {
            return Err(conflict("this subscriber is fed by a queue, and has no cursor"));
        }
        match self.get(name) {
            Some(subscriber) => Ok(subscriber),
            None => self.refresh_one(name).await?.ok_or_else(no_subscriber),
        }
    }

    fn check_not_in_file(&self, name: &str) -> Result<(), Problem> {
        if self.in_file.contains_key(name) {
            return Err(conflict("this subscriber is in the configuration file: change it there"));
        }
        Ok(())
    }

    pub(super) async fn put(
        &self,
        name: &str,
        given: Map<String, Value>,
    ) -> Result<Stored, Problem> {
        plain_name(name)
            .map_err(|error| Refusal::invalid("", format!("is a subscriber, which {error}")))?;
        self.check_not_in_file(name)?;
        let store = &*self.context.store;
        loop {
            let old = Definition::load(store, name).await?;
            let (settings, secret) =
                with_hidden_settings(given.clone(), old.as_ref().map(|(old, _)| old))?;
            let spec = self.check(name, &settings)?;
            let definition = Definition::new(settings);
            let outcome = match &old {
                None => {
                    let progress = self.first_progress(&spec).await?;
                    self.registry
                        .change(self, name, definition.create(store, name, &progress))
                        .await?
                }
                Some((old, version)) => {
                    let definition = definition.replacing(old, store).await?;
                    self.registry
                        .change(self, name, definition.save(store, name, Some(*version)))
                        .await?
                }
            };
            if outcome == SaveOutcome::Saved {
                let subscriber = self.get(name).ok_or_else(no_subscriber)?;
                return Ok(Stored { subscriber, is_new: old.is_none(), secret });
            }
        }
    }

    fn check(&self, name: &str, settings: &Map<String, Value>) -> Result<SubscriberSpec, Refusal> {
        if let Some(setting) = ["url_env", "secret_env", "stream"]
            .into_iter()
            .find(|name| settings.contains_key(*name))
        {
            return Err(Refusal::invalid(
                &format!("/{setting}"),
                "is only for the configuration file",
            ));
        }
        let spec = SubscriberSpec::from_json(name, settings, Some(&self.catalog))?;
        match &spec.handler {
            HandlerSpec::Log | HandlerSpec::Audit => Err(Refusal::invalid(
                "/handler",
                "must be webhook or pull: log and audit are only for the file",
            )),
            HandlerSpec::Webhook(webhook) if self.context.clients.check(&webhook.url).is_err() => {
                Err(Refusal::invalid(
                    "/url",
                    "must have a public address, or one in webhooks.allowed_networks",
                ))
            }
            HandlerSpec::Pull { .. } if settings.contains_key("secret") => {
                Err(Refusal::invalid("/secret", "needs the handler webhook"))
            }
            _ => Ok(spec),
        }
    }

    /// Checks that there is room for a new subscriber, and returns the progress that it starts
    /// with.
    async fn first_progress(&self, spec: &SubscriberSpec) -> Result<DeliveryProgress, Problem> {
        if self.count() >= MAX_SUBSCRIBERS {
            return Err(conflict(&format!(
                "there are {MAX_SUBSCRIBERS} subscribers, which is the limit"
            )));
        }
        let head = self.context.tail.fresh_head().await?;
        Ok(DeliveryProgress::starting_after(check_after(
            spec.settings.after.unwrap_or(head),
            head,
        )?))
    }

    /// Deletes a subscriber. The sweep in `maintenance.rs` removes its lists in the background.
    pub(super) async fn delete(&self, name: &str) -> Result<(), Problem> {
        self.check_not_in_file(name)?;
        let store = &*self.context.store;
        let id = match Definition::load(store, name).await {
            // A damaged definition gives no id, so the progress is left for the sweep.
            Err(StoreError::Damaged(_)) => None,
            loaded => Some(loaded?.ok_or_else(no_subscriber)?.0.id),
        };
        let delete = async {
            store.delete_state(&format!("{DEFINITION_PREFIX}{name}")).await?;
            if let Some(id) = id {
                store.delete_state(&progress_key(id)).await?;
            }
            store.delete_lease(&own_lease(name)).await
        };
        self.registry.change(self, name, delete).await?;
        self.wants_sweep.notify_one();
        Ok(())
    }

    pub(super) async fn seek(&self, subscriber: &Subscriber, after: Seq) -> Result<(), Problem> {
        check_after(after, self.context.tail.fresh_head().await?)?;
        migration::drop_through(&*self.context.store, subscriber.id(), after).await?;
        change_progress(self.context.store.clone(), subscriber.id(), |progress| {
            progress.seek(after);
            true
        })
        .await?;
        Ok(self.announce(&subscriber.spec.name).await?)
    }

    /// Adds the entry at `seq` to the resend list. The subscriber must want the entry, so that a
    /// mistyped seq cannot send one customer's fact to another customer.
    pub(super) async fn resend(&self, subscriber: &Subscriber, seq: Seq) -> Result<(), Problem> {
        let (store, head) = (&*self.context.store, self.context.tail.fresh_head().await?);
        let is_in_log = (state::trimmed_through(store).await? + 1..=head).contains(&seq)
            || Hold::load(store, subscriber.id())
                .await?
                .is_some_and(|hold| hold.seqs().contains(&seq));
        let ids = [FactId::of_seq(seq)];
        let found =
            if is_in_log { subscriber.source.contents(&ids).await?.pop().flatten() } else { None };
        let content = found.ok_or_else(|| {
            Problem::not_found("the log has no entry at this seq that the subscriber wants")
        })?;
        let item =
            content.to_item(ListKind::Again.of(subscriber.id()), Positions::default().next());
        self.context.store.add_items(vec![item], Admission::IfRoom).await?;
        Ok(self.announce(&subscriber.spec.name).await?)
    }

    pub(super) async fn skip(&self, subscriber: &Subscriber, seq: Seq) -> Result<(), Problem> {
        let (store, mut is_parked) = (&self.context.store, false);
        let mut checkpoint = Checkpoint::new(store.clone(), &progress_key(subscriber.id()));
        let mut stored: Option<DeliveryProgress> = checkpoint.refresh().await?;
        while let Some(mut progress) = stored {
            // The fact may be next in line without being listed, as when no worker has pulled yet.
            let demand = Demand { batch: 1, has_room: true, reads_ahead: true, again_from: None };
            if progress.exists
                && progress.find(seq).is_none()
                && let Some(read @ (Read::Forward { .. } | Read::Lane { .. })) =
                    progress.next_read(demand)
            {
                let fetched = subscriber.source.fetch(read, &Access::default()).await?;
                progress.apply(fetched, 1, |_| None);
            }
            let Some(id) = progress.find(seq) else { break };
            if !std::mem::replace(&mut is_parked, true) {
                let last_error = progress.last_error.as_ref().filter(|_| progress.is_failing());
                let error = last_error.map_or("it was skipped".into(), |(_, error)| {
                    format!("it was skipped after: {error}")
                });
                let parking = Parking { reason: Reason::Skipped, error, attempts: 0 };
                subscriber.park(id, &parking, None).await?;
            }
            progress.remove(id);
            stored = checkpoint.save(json::to_string(&progress)).await?;
        }
        if !is_parked {
            return Err(conflict("this fact is not among the next that the subscriber owes"));
        }
        Ok(self.announce(&subscriber.spec.name).await?)
    }

    /// Makes every node wake the subscriber, by saving its definition unchanged under a new
    /// version. A conflict is ignored, because the save that won has the same effect.
    pub(super) async fn announce(&self, name: &str) -> Result<()> {
        let store = &*self.context.store;
        let save_again = async {
            if let Some((definition, version)) = Definition::load(store, name).await? {
                let _ = definition.save(store, name, Some(version)).await?;
            }
            Ok(())
        };
        self.registry.change(self, name, save_again).await
    }
}

fn check_after(after: Seq, head: Seq) -> Result<Seq, Refusal> {
    if after > head {
        return Err(Refusal::invalid(
            "/after",
            format!("must not be past the head, which is {head}"),
        ));
    }
    Ok(after)
}

/// Fills in the `HIDDEN_SETTINGS` that a webhook's update omits. If the webhook still has no
/// secret, a secret is generated, and is also returned separately.
fn with_hidden_settings(
    mut settings: Map<String, Value>,
    old: Option<&Definition>,
) -> Result<(Map<String, Value>, Option<String>), Problem> {
    settings.retain(|_, value| !value.is_null());
    if settings.get("handler").is_none_or(|handler| handler != "webhook") {
        return Ok((settings, None));
    }
    for (name, value) in old.iter().flat_map(|old| &old.settings) {
        if HIDDEN_SETTINGS.contains(&name.as_str()) {
            settings.entry(name).or_insert_with(|| value.clone());
        }
    }
    if settings.contains_key("secret") {
        return Ok((settings, None));
    }
    let mut key = [0; 32];
    rand::fill(&mut key).map_err(|_| Problem::unavailable("the system gave no random bytes"))?;
    let secret = format!("whsec_{}", BASE64_STANDARD.encode(key));
    settings.insert("secret".into(), secret.clone().into());
    Ok((settings, Some(secret)))
}
