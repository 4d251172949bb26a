//! Reads settings into their type, and reports every wrong one, never with its value.

use figment::{error::Kind, value::Value};
use garde::Validate;
use serde::de::DeserializeOwned;

use super::sources::{self, Source};

/// Serde stops at its first error, so each wrong setting is reported and removed, and the rest is
/// tried again.
pub(super) fn extract<T>(
    mut sources: Vec<Source>,
    mut report: impl FnMut(&[&str], String),
) -> Option<T>
where
    T: DeserializeOwned + Validate<Context = ()>,
{
    let settings: T = loop {
        let error = match sources::merge(&sources).extract_lossy() {
            Ok(settings) => break settings,
            Err(error) => error,
        };
        let path: Vec<&str> = error.path.iter().map(String::as_str).collect();
        report(&path, explain(&error.kind));
        let mut given = sources.iter_mut().rev().filter(|source| !source.is_defaults());
        given.find_map(|source| remove(&mut source.settings, &path))?;
    };
    for (path, error) in settings.validate().err().iter().flat_map(garde::Report::iter) {
        report(&path.to_string().split('.').collect::<Vec<_>>(), error.to_string());
    }
    Some(settings)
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
            let child = table.get_mut(key)?;
            match (rest, &*child) {
                ([], _) | ([_], Value::Array(..)) => table.remove(key),
                _ => remove(child, rest),
            }
        }
        Value::Array(_, items) => remove(items.get_mut(key.parse::<usize>().ok()?)?, rest),
        _ => None,
    }
}
