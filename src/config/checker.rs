//! Collects the errors in the settings, so that they are all reported at once.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use figment::{Figment, error::Kind, value::Value};
use garde::Validate;
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;

use super::sources::{self, Environment, Source};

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

    /// Serde stops at its first error, so each invalid setting is recorded and removed, and the
    /// rest is deserialised again.
    pub(super) fn extract<T>(&mut self) -> Option<T>
    where
        T: DeserializeOwned + Validate<Context = ()>,
    {
        let mut sources = self.sources.clone();
        let settings: T = loop {
            let error = match sources::merge(&sources).extract_lossy() {
                Ok(settings) => break settings,
                Err(error) => error,
            };
            let path: Vec<&str> = error.path.iter().map(String::as_str).collect();
            self.report(&path, explain(&error.kind));
            sources
                .iter_mut()
                .skip(1)
                .rev()
                .find_map(|source| remove(&mut source.settings, &path))?;
        };
        for (path, error) in settings.validate().err().iter().flat_map(garde::Report::iter) {
            self.report(&path.to_string().split('.').collect::<Vec<_>>(), error);
        }
        Some(settings)
    }

    /// Records an error. Only a setting's first error is kept, since later ones follow from it.
    pub fn report(&mut self, path: &[&str], detail: impl fmt::Display) {
        let setting = self.describe(path);
        if self.errors.iter().all(|(known, _)| *known != setting) {
            self.errors.push((setting, detail.to_string()));
        }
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
    pub(super) fn secret(
        &mut self,
        [section, table, name]: [&str; 3],
        given: Option<&SecretString>,
        variable: Option<&String>,
    ) -> Option<(String, String)> {
        let by_variable = format!("{name}_env");
        let found = match (given, variable) {
            (None, None) => return None,
            (Some(secret), None) => {
                return Some((name.into(), secret.expose_secret().trim().into()));
            }
            (Some(_), Some(_)) => Err(format!("cannot be given together with {name}")),
            // The error omits the variable's name, in case the user put the secret itself there.
            (None, Some(variable)) => (self.environment.get(variable).map(|value| value.trim()))
                .filter(|value| !value.is_empty())
                .ok_or_else(|| "names an environment variable that is not set".to_owned()),
        };
        let value = self.ok_or_report(&[section, table, &by_variable], found)?;
        Some((by_variable, value.into()))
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

/// Never includes the value in the message, because it may be a secret.
fn explain(kind: &Kind) -> String {
    match kind {
        Kind::InvalidType(_, expected) | Kind::InvalidValue(_, expected) => {
            format!("must be {expected}")
        }
        Kind::UnknownField(_, known) => {
            format!("is not a setting. Known here: {}", known.join(", "))
        }
        Kind::UnknownVariant(_, known) => format!("must be one of {}", known.join(", ")),
        other => other.to_string(),
    }
}

/// Removes the setting at `path`. For a list item it removes the whole list, so that no index
/// shifts.
fn remove(value: &mut Value, path: &[&str]) -> Option<Value> {
    let (key, rest) = path.split_first()?;
    match value {
        Value::Dict(_, table) => {
            let child = table.get_mut(*key)?;
            match (rest, &*child) {
                ([], _) | ([_], Value::Array(..)) => table.remove(*key),
                _ => remove(child, rest),
            }
        }
        Value::Array(_, items) => remove(items.get_mut(key.parse::<usize>().ok()?)?, rest),
        _ => None,
    }
}
