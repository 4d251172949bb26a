//! Loads and checks all of the configuration, before anything runs.

mod access;
mod checker;
mod events;
mod settings;
mod sources;
mod subscribers;
mod values;

use std::{path::Path, sync::Arc};

use crate::event::{Catalog, Classifier};
pub use access::ApiKey;
pub use checker::{Checker, ConfigError};
pub use settings::{BackendName, Limits, RetryPolicy, Scope, Settings};
pub use sources::Environment;
pub use subscribers::{AMBIGUOUS_FAILURE_DELAYS, HandlerSpec, SubscriberSpec, WebhookSpec};

/// A validated configuration.
pub struct Config {
    pub settings: Settings,
    pub keys: Vec<ApiKey>,
    pub catalog: Arc<Catalog>,
    pub classifier: Arc<Classifier>,
    pub subscribers: Vec<SubscriberSpec>,
}

impl Config {
    /// Loads the defaults, then `file`, then the environment. `check_more` runs the caller's own
    /// checks, so that their errors are reported together with all the others.
    pub fn load<T>(
        file: Option<&Path>,
        environment: &Environment,
        check_more: impl FnOnce(&Settings, &mut Checker<'_>) -> T,
    ) -> Result<(Self, T), ConfigError> {
        let mut check = Checker::new(file, environment)?;
        let checked = check.extract().map(|settings| {
            let more = check_more(&settings, &mut check);
            let config = Self {
                keys: access::keys(&settings, &mut check),
                catalog: Arc::new(events::catalog(&settings, &mut check)),
                classifier: Arc::new(events::classifier(&settings, &mut check)),
                subscribers: subscribers::specs(&settings, &mut check),
                settings,
            };
            (config, more)
        });
        check.finish(checked)
    }
}
