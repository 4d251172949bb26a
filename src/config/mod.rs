//! Loads and checks all of the configuration, before anything runs.

mod access;
mod backend;
mod events;
mod settings;
mod sources;
mod subscribers;

use std::{collections::BTreeMap, fmt, path::Path, sync::Arc};

use garde::Validate;

use crate::event::{Catalog, Classifier};
pub use access::{ApiKey, Scope};
pub use backend::Backend;
pub use settings::{Limits, RetryPolicy, Secret, Settings};
use sources::Sources;
pub use subscribers::{HandlerSpec, SubscriberSpec, UNCLEAR_DELAYS, WebhookSpec};

/// The process's environment, passed in.
pub type Environment = BTreeMap<String, String>;

/// A configuration that is known to be right.
pub struct Config {
    pub settings: Settings,
    pub backend: Backend,
    pub keys: Vec<ApiKey>,
    pub catalog: Arc<Catalog>,
    pub classifier: Arc<Classifier>,
    pub subscribers: Vec<SubscriberSpec>,
    /// Settings that are given, and have no effect here.
    pub warnings: Vec<String>,
}

/// Everything that is wrong, one line each.
#[derive(Debug, thiserror::Error)]
pub struct ConfigError(Vec<String>);

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the configuration is wrong:\n  {}", self.0.join("\n  "))
    }
}

impl Config {
    /// The defaults, then `file`, then the environment.
    pub fn load(file: Option<&Path>, environment: &Environment) -> Result<Self, ConfigError> {
        let sources = Sources::gather(file, environment)?;
        let folder = file.and_then(Path::parent).unwrap_or(Path::new(""));
        let mut check = Check { sources: &sources, environment, folder, faults: Vec::new() };
        let Some(settings) = sources.extract(&mut check) else { return Err(check.into_error()) };
        for (path, error) in settings.validate().err().iter().flat_map(garde::Report::iter) {
            check.fault(&path.to_string().split('.').collect::<Vec<_>>(), error);
        }
        let backend = backend::choose(&settings, &mut check);
        let config = Self {
            warnings: backend::unused_settings(&backend, &settings, &sources),
            backend,
            keys: access::keys(&settings, &mut check),
            catalog: Arc::new(events::catalog(&settings, &mut check)),
            classifier: Arc::new(events::classifier(&settings, &mut check)),
            subscribers: subscribers::specs(&settings, &mut check),
            settings,
        };
        if check.faults.is_empty() { Ok(config) } else { Err(check.into_error()) }
    }
}

/// Collects faults, so that all of them are told at once.
struct Check<'a> {
    sources: &'a Sources,
    environment: &'a Environment,
    /// Where the paths in the configuration file start from.
    folder: &'a Path,
    faults: Vec<(String, String)>,
}

impl Check<'_> {
    /// Only a setting's first fault is told, since later ones follow from it.
    fn fault(&mut self, path: &[impl AsRef<str>], detail: impl fmt::Display) {
        let setting = self.sources.describe(path);
        if self.faults.iter().all(|(told, _)| *told != setting) {
            self.faults.push((setting, detail.to_string()));
        }
    }

    fn take<T>(&mut self, path: &[&str], result: Result<T, impl fmt::Display>) -> Option<T> {
        result.map_err(|detail| self.fault(path, detail)).ok()
    }

    /// A secret that is given as the setting `name`, or in the variable that `name_env` names,
    /// with the name of the setting that gave it.
    fn secret(
        &mut self,
        [section, table, name]: [&str; 3],
        given: Option<&Secret>,
        variable: Option<&String>,
    ) -> Option<(String, String)> {
        let by_variable = format!("{name}_env");
        let found = match (given, variable) {
            (None, None) => return None,
            (Some(secret), None) => return Some((name.into(), secret.expose().trim().into())),
            (Some(_), Some(_)) => Err(format!("cannot be given together with {name}")),
            // The name is not repeated: the secret itself may have been put in its place.
            (None, Some(variable)) => (self.environment.get(variable).map(|value| value.trim()))
                .filter(|value| !value.is_empty())
                .ok_or_else(|| "names an environment variable that is not set".to_owned()),
        };
        let value = self.take(&[section, table, &by_variable], found)?;
        Some((by_variable, value.into()))
    }

    fn into_error(self) -> ConfigError {
        let lines = self.faults.into_iter().map(|(setting, detail)| format!("{setting}: {detail}"));
        ConfigError(lines.collect())
    }
}

fn is_plain_name(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    (1..=64).contains(&name.len()) && name.bytes().all(allowed)
}
