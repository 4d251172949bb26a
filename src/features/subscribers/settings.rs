//! Makes a subscriber, and replaces or patches its settings, over HTTP.

use std::sync::Arc;

use aws_lc_rs::rand;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value, json};

use super::{
    DeliveryProgress, Subscribers,
    actions::{check_after, conflict, in_file, no_subscriber},
    definition::{Definition, is_webhook},
    subscriber::Subscriber,
};
use crate::{
    config::{HandlerSpec, SubscriberSpec, plain_name},
    event::{Refusal, time},
    http::Problem,
    storage::SaveOutcome,
};

type Settings = Map<String, Value>;

const MAX_SUBSCRIBERS: usize = 10_000;
/// The API does not show these settings again, so an update that omits a setting keeps its value.
const HIDDEN_SETTINGS: [&str; 3] = ["url", "headers", "secret"];
/// A `GET` shows these beside the settings. They are ignored, so that its answer can be put back.
const SHOWN_ONLY: [&str; 12] = [
    "name",
    "readOnly",
    "orphaned",
    "disabledReason",
    "state",
    "cursor",
    "backlog",
    "failing",
    "lastError",
    "lastErrorAt",
    "nextAttemptAt",
    "missed",
];

pub(super) struct Stored {
    pub subscriber: Arc<Subscriber>,
    pub is_new: bool,
    /// The signing secret, if this request generated it.
    pub secret: Option<String>,
}

impl Subscribers {
    pub(super) async fn put(&self, name: &str, given: Settings) -> Result<Stored, Problem> {
        self.store_settings(name, |old| Ok(with_hidden_settings(given.clone(), old))).await
    }

    /// Applies a JSON merge patch. The only patch for a subscriber in the configuration file is the
    /// one that enables a webhook which Throughline has disabled.
    pub(super) async fn patch(&self, name: &str, patch: Settings) -> Result<Stored, Problem> {
        let patch = Value::Object(patch);
        if self.in_file.contains_key(name) && patch == json!({ "enabled": true }) {
            return self.enable_in_file(name).await;
        }
        let patched = |old: Option<&Definition>| {
            let old = old.ok_or_else(no_subscriber)?;
            if old.is_from_file {
                return Err(conflict("this subscriber has left the configuration file"));
            }
            let mut settings = Value::Object(old.settings.clone());
            json_patch::merge(&mut settings, &patch);
            Ok(serde_json::from_value(settings).unwrap_or_default())
        };
        self.store_settings(name, patched).await
    }

    async fn enable_in_file(&self, name: &str) -> Result<Stored, Problem> {
        let store = &*self.context.store;
        while let Some((old, version)) = Definition::load(store, name).await?
            && old.disabled.is_some()
        {
            let enabled = Definition { disabled: None, retry_asked_at: Some(time::now()), ..old };
            let save = enabled.save(store, name, Some(version));
            if self.registry.change(self, name, save).await? == SaveOutcome::Saved {
                let subscriber = self.get(name).ok_or_else(no_subscriber)?;
                return Ok(Stored { subscriber, is_new: false, secret: None });
            }
        }
        Err(in_file())
    }

    /// Stores the settings that `next` makes of the stored definition, if there is one.
    async fn store_settings(
        &self,
        name: &str,
        next: impl Fn(Option<&Definition>) -> Result<Settings, Problem>,
    ) -> Result<Stored, Problem> {
        plain_name(name)
            .map_err(|error| Refusal::invalid("", format!("is a subscriber, which {error}")))?;
        self.check_not_in_file(name)?;
        let store = &*self.context.store;
        loop {
            let old = Definition::load(store, name).await?;
            let mut settings = next(old.as_ref().map(|(old, _)| old))?;
            settings.retain(|name, _| !SHOWN_ONLY.contains(&name.as_str()));
            let secret = add_missing_secret(&mut settings)?;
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

    fn check(&self, name: &str, settings: &Settings) -> Result<SubscriberSpec, Refusal> {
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
}

/// Fills in the `HIDDEN_SETTINGS` that a webhook's update omits.
fn with_hidden_settings(mut settings: Settings, old: Option<&Definition>) -> Settings {
    settings.retain(|_, value| !value.is_null());
    for (name, value) in old.iter().flat_map(|old| &old.settings) {
        if is_webhook(&settings) && HIDDEN_SETTINGS.contains(&name.as_str()) {
            settings.entry(name).or_insert_with(|| value.clone());
        }
    }
    settings
}

/// Generates a secret for a webhook that has none, and returns that secret.
fn add_missing_secret(settings: &mut Settings) -> Result<Option<String>, Problem> {
    if !is_webhook(settings) || settings.contains_key("secret") {
        return Ok(None);
    }
    let mut key = [0; 32];
    rand::fill(&mut key).map_err(|_| Problem::unavailable("the system gave no random bytes"))?;
    let secret = format!("whsec_{}", BASE64_STANDARD.encode(key));
    settings.insert("secret".into(), secret.clone().into());
    Ok(Some(secret))
}
