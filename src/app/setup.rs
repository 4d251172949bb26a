//! The configuration, with the back end that it asks for.

use std::{path::Path, sync::Arc};

use super::backend_choice::BackendChoice;
use crate::{
    config::{Config, ConfigError, Environment, MAIN_STREAM},
    runtime::{memory::MemoryBudget, outage::OpenError},
};

/// It is that of the stream `main`, and holds those of the others.
pub struct Setup {
    pub config: Config,
    /// Warnings about settings that have no effect on this back end.
    pub warnings: Vec<String>,
    /// All streams of a node share it.
    pub memory: Arc<MemoryBudget>,
    pub(super) backend: BackendChoice,
    pub(super) others: Vec<Arc<Setup>>,
}

impl Setup {
    pub fn load(file: Option<&Path>, environment: &Environment) -> Result<Self, ConfigError> {
        let (config, (warnings, backend, others)) =
            Config::load(file, environment, |settings, check| {
                let backend = BackendChoice::of(settings, check);
                let others = settings.streams.keys().filter_map(|name| {
                    Some((name.clone(), backend.of_stream(name, settings, check)?))
                });
                let others: Vec<_> = others.collect();
                (backend.warnings(settings, check), backend, others)
            })?;
        let memory = Arc::new(MemoryBudget::for_streams(others.len() + 1));
        let other = |(name, backend): (String, _)| {
            Arc::new(Self {
                config: config.for_stream(&name),
                warnings: Vec::new(),
                memory: memory.clone(),
                backend,
                others: Vec::new(),
            })
        };
        Ok(Self {
            others: others.into_iter().map(other).collect(),
            config: config.for_stream(MAIN_STREAM),
            warnings,
            memory,
            backend,
        })
    }

    /// `main` comes first.
    pub fn streams(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.others.iter().map(Arc::as_ref))
    }

    pub fn stream(&self, name: &str) -> Result<&Self, OpenError> {
        let found = self.streams().find(|stream| stream.config.stream == name);
        found.ok_or_else(|| OpenError::Refused(format!("the configuration has no stream {name:?}")))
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
