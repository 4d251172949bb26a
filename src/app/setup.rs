//! The configuration, with the back end that it asks for.

use std::path::Path;

use super::backend_choice::BackendChoice;
use crate::config::{Config, ConfigError, Environment};

pub struct Setup {
    pub config: Config,
    /// Warnings about settings that have no effect on this back end.
    pub warnings: Vec<String>,
    pub(super) backend: BackendChoice,
}

impl Setup {
    pub fn load(file: Option<&Path>, environment: &Environment) -> Result<Self, ConfigError> {
        let (config, (warnings, backend)) = Config::load(file, environment, |settings, check| {
            let backend = BackendChoice::of(settings, check);
            (backend.warnings(settings, check), backend)
        })?;
        Ok(Self { config, warnings, backend })
    }

    pub fn backend_name(&self) -> &'static str {
        match self.backend {
            BackendChoice::Embedded { .. } => "embedded",
            BackendChoice::Services { .. } => "services",
        }
    }

    pub fn data_dir(&self) -> Option<&Path> {
        match &self.backend {
            BackendChoice::Embedded { data_dir } => Some(data_dir),
            BackendChoice::Services { .. } => None,
        }
    }
}
