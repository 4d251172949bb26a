//! A subscriber as the API shows it. The view has no field for the URL or the headers, which are
//! secret.

use std::time::Duration;

use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    config::{DeliveryOrder, HandlerName, HandlerSpec, RetryPolicy, SubscriberSpec},
    event::FilterSpec,
    features::subscribers::{
        Status,
        subscriber::{Origin, Subscriber},
    },
};

/// Its settings have the names that `PUT` takes.
#[derive(Serialize, ToSchema)]
#[schema(as = Subscriber)]
pub(super) struct View {
    pub name: String,
    /// It is in the configuration file, and cannot be changed over HTTP.
    #[serde(rename = "readOnly")]
    read_only: bool,
    /// It has left the file. It gets nothing, and keeps its place until it is deleted.
    orphaned: bool,
    handler: Option<HandlerName>,
    enabled: bool,
    /// Why Throughline has disabled the webhook, if it has.
    #[serde(rename = "disabledReason")]
    disabled_reason: Option<String>,
    filter: Option<FilterSpec>,
    bindings: Option<Vec<String>>,
    ordered: DeliveryOrder,
    concurrency: Option<usize>,
    batch: Option<usize>,
    retry: Option<RetryPolicy>,
    park_after: Option<String>,
    body: Option<String>,
    timeout: Option<String>,
    rate: Option<String>,
    disable_after: Option<String>,
    ack_timeout: Option<String>,
    /// Only in the answer that has made it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    #[serde(flatten)]
    status: Status,
}

impl View {
    pub fn of_file(spec: &SubscriberSpec, status: Status) -> Self {
        let text = |duration: &Duration| humantime::format_duration(*duration).to_string();
        let (webhook, ack_timeout) = match &spec.handler {
            HandlerSpec::Webhook(webhook) => (Some(webhook), None),
            HandlerSpec::Pull { ack_timeout } => (None, Some(ack_timeout)),
            HandlerSpec::Log | HandlerSpec::Audit => (None, None),
        };
        let given = &spec.settings;
        Self {
            name: spec.name.clone(),
            read_only: true,
            orphaned: false,
            handler: given.handler,
            enabled: spec.is_enabled(),
            disabled_reason: None,
            filter: given.filter.clone(),
            bindings: given.bindings.clone(),
            ordered: spec.order(),
            concurrency: given.concurrency,
            batch: webhook.map(|webhook| webhook.batch),
            retry: given.retry,
            park_after: given.park_after.as_ref().map(text),
            body: given.body.clone(),
            timeout: webhook.map(|webhook| text(&webhook.timeout)),
            rate: given.rate.as_ref().map(ToString::to_string),
            disable_after: given
                .disable_after
                .map(|limit| limit.as_ref().map_or("never".into(), text)),
            ack_timeout: ack_timeout.map(text),
            secret: None,
            status,
        }
    }

    pub fn new(subscriber: &Subscriber, status: Status) -> Self {
        let view = Self {
            enabled: subscriber.is_enabled(),
            disabled_reason: subscriber.definition.disabled.clone().map(|(reason, _)| reason),
            ..Self::of_file(&subscriber.spec, status)
        };
        match subscriber.origin {
            Origin::File => view,
            Origin::Api => Self { read_only: false, ..view },
            Origin::Orphaned => {
                let handler = subscriber.definition.settings.get("handler").cloned();
                let handler = handler.and_then(|handler| serde_json::from_value(handler).ok());
                Self { read_only: false, orphaned: true, handler, ack_timeout: None, ..view }
            }
        }
    }
}
