//! Loads and checks all of the configuration, before anything runs.

mod access;
mod alerts;
mod backup;
mod checker;
mod events;
mod extract;
mod grant;
mod inbound;
mod placeholders;
mod retention;
mod retry;
mod settings;
mod sources;
mod streams;
mod subscribers;
mod values;

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use url::Url;

use crate::event::{Catalog, Classifier};
pub use access::ApiKey;
pub use alerts::{AlertSettings, AlertSpec, Trigger};
pub use backup::BackupSpec;
pub use checker::{Checker, ConfigError};
pub use grant::{Grant, Rate, Scope};
pub use inbound::{InboundSpec, Provider};
pub use retry::RetryPolicy;
pub use settings::{BackendName, Limits, Settings};
pub use sources::Environment;
pub use streams::{MAIN_STREAM, is_stream_name};
pub use subscribers::{
    DeliveryOrder, HandlerName, HandlerSpec, Selection, SubscriberSettings, SubscriberSpec,
    WebhookSpec, signing_key,
};
pub use values::plain_name;

/// A validated configuration. [`Self::for_stream`] narrows it to one stream.
#[derive(Clone)]
pub struct Config {
    pub settings: Arc<Settings>,
    pub stream: String,
    pub retention: retention::Retention,
    /// How long to wait for a service that is not up yet.
    pub start_wait: Duration,
    pub keys: Vec<ApiKey>,
    pub inbound: BTreeMap<String, InboundSpec>,
    pub catalog: Arc<Catalog>,
    pub classifier: Arc<Classifier>,
    pub subscribers: Vec<Arc<SubscriberSpec>>,
    pub alerts: BTreeMap<String, Arc<AlertSpec>>,
    pub webhook_proxy: Option<Url>,
    pub backup: Option<BackupSpec>,
}

impl Config {
    /// The subscribers that the relay feeds.
    pub fn queue_subscribers(&self) -> impl Iterator<Item = &Arc<SubscriberSpec>> {
        self.subscribers.iter().filter(|spec| spec.has_queue())
    }

    /// Loads the defaults, then `file`, then the environment. `check_more` runs the caller's own
    /// checks, so that their errors are reported together with all the others.
    pub fn load<T>(
        file: Option<&Path>,
        environment: &Environment,
        check_more: impl FnOnce(&Settings, &mut Checker<'_>) -> T,
    ) -> Result<(Self, T), ConfigError> {
        let mut check = Checker::new(file, environment)?;
        let checked = check.extract().map(|settings: Settings| {
            settings.check_placeholders(&mut check);
            streams::check_retention(&settings, &mut check);
            let more = check_more(&settings, &mut check);
            streams::check(&settings, &mut check);
            let catalog = events::catalog(&settings, &mut check);
            let proxy = settings.webhooks.proxy.as_ref().map(subscribers::http_url).transpose();
            let config = Self {
                webhook_proxy: check.ok_or_report(&["webhooks", "proxy"], proxy).flatten(),
                backup: settings.backup.spec(environment, &mut check),
                keys: access::keys(&settings, &mut check),
                inbound: inbound::specs(&settings.inbound, &mut check),
                classifier: Arc::new(events::classifier(&settings, &mut check)),
                subscribers: subscribers::specs(&settings, &catalog, &mut check),
                alerts: alerts::specs(&settings.alerts, &mut check),
                catalog: Arc::new(catalog),
                stream: MAIN_STREAM.into(),
                retention: settings.retention,
                start_wait: settings.lifecycle.start_wait,
                settings: Arc::new(settings),
            };
            (config, more)
        });
        check.finish(checked)
    }
}
