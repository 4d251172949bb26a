//! Collects the errors in the settings, so that they are all reported at once.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use figment::Figment;
use garde::Validate;
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;

use super::{
    extract::extract,
    placeholders,
    sources::{self, Environment, Source},
};
use crate::event::Violation;

/// All configuration errors, one line each.
#[derive(Debug, thiserror::Error)]
#[error("the configuration is wrong:\n  {}", .0.join("\n  "))]
pub struct ConfigError(Vec<String>);

pub struct Checker<'a> {
    sources: Vec<Source>,
    merged: Figment,
    environment: &'a Environment,
    /// The base for relative paths in the configuration file.
    folder: &'a Path,
    /// Pairs of a setting, described with its source, and its error message.
    errors: Vec<(String, String)>,
}

impl<'a> Checker<'a> {
    pub(super) fn new(
        file: Option<&'a Path>,
        environment: &'a Environment,
    ) -> Result<Self, ConfigError> {
        let sources =
            sources::gather(file, environment).map_err(|cause| ConfigError(vec![cause]))?;
        let folder = file.and_then(Path::parent).unwrap_or(Path::new(""));
        Ok(Self {
            merged: sources::merge(&sources),
            sources,
            environment,
            folder,
            errors: Vec::new(),
        })
    }

    pub(super) fn extract<T: DeserializeOwned + Validate<Context = ()>>(&mut self) -> Option<T> {
        extract(self.sources.clone(), |path, detail| self.report(path, detail))
    }

    /// Records an error. Only a setting's first error is kept, since later ones follow from it.
    pub fn report(&mut self, path: &[&str], detail: impl fmt::Display) {
        let setting = self.describe(path);
        if self.errors.iter().all(|(known, _)| *known != setting) {
            self.errors.push((setting, detail.to_string()));
        }
    }

    /// Records an error whose pointer begins at `table`.
    pub(super) fn report_within(&mut self, table: &[&str], violation: &Violation) {
        let path = table.iter().copied().chain(violation.pointer.split('/').skip(1));
        self.report(&path.collect::<Vec<_>>(), &violation.detail);
    }

    /// Returns the value, or records the error against the setting at `path` and returns `None`.
    pub fn ok_or_report<T>(
        &mut self,
        path: &[&str],
        result: Result<T, impl fmt::Display>,
    ) -> Option<T> {
        result.map_err(|detail| self.report(path, detail)).ok()
    }

    /// A setting's name, and where its value came from.
    pub fn describe(&self, path: &[&str]) -> String {
        sources::describe(&self.merged, path)
    }

    /// Whether the user has set it, rather than the defaults.
    pub fn is_given(&self, path: &[&str]) -> bool {
        sources::source_of(&self.merged, path).is_some()
    }

    /// Reads a file that a setting names, and returns its resolved path and its text.
    pub fn read_file(&self, file: &Path) -> (PathBuf, Result<String, String>) {
        let file = self.folder.join(file);
        let text = sources::read_text(&file);
        (file, text)
    }

    /// Resolves a secret, given either as the setting `name` or in the environment variable named
    /// by `name_env`. Returns the name of the setting that was used, and the secret.
    pub fn secret(
        &mut self,
        [section, table, name]: [&str; 3],
        given: Option<&SecretString>,
        variable: Option<&String>,
    ) -> Option<(String, String)> {
        let by_variable = format!("{name}_env");
        let found = match (given, variable) {
            (None, None) => return None,
            (Some(secret), None) => {
                let (secret, way) =
                    (secret.expose_secret(), format!("name its variable in {by_variable}"));
                self.ok_or_report(&[section, table, name], placeholders::check(secret, &way));
                return Some((name.into(), secret.trim().into()));
            }
            (Some(_), Some(_)) => Err(format!("cannot be given together with {name}")),
            // The error omits the variable's name, in case the user put the secret itself there.
            (None, Some(variable)) => (self.environment.get(variable).map(|value| value.trim()))
                .filter(|value| !value.is_empty())
                .ok_or_else(|| "names an environment variable that is not set".to_owned()),
        };
        let value = self.ok_or_report(&[section, table, &by_variable], found)?;
        let is_filled_in = placeholders::check(value, "have whatever sets the variable fill it in");
        self.ok_or_report(&[section, table, &by_variable], is_filled_in);
        Some((by_variable, value.into()))
    }

    /// Runs checks whose errors do not count. Returns `None` if there were any.
    pub(super) fn without_reporting<T>(
        &mut self,
        checks: impl FnOnce(&mut Self) -> T,
    ) -> Option<T> {
        let earlier = std::mem::take(&mut self.errors);
        let result = checks(self);
        std::mem::replace(&mut self.errors, earlier).is_empty().then_some(result)
    }

    pub(super) fn finish<T>(self, checked: Option<T>) -> Result<T, ConfigError> {
        checked.filter(|_| self.errors.is_empty()).ok_or_else(|| {
            ConfigError(
                self.errors
                    .iter()
                    .map(|(setting, detail)| format!("{setting}: {detail}"))
                    .collect(),
            )
        })
    }
}
