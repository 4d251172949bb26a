//! Finds the state values that have changed since the backup last looked: definitions, cursors and the
//! like. A look at a prefix in which nothing has been written costs one small read at most.

use std::collections::HashMap;

use tokio::time::Instant;

use super::{changes::Writer, error::Result};
use crate::{
    event::json,
    features::{
        alerts,
        backup::{line::Line, sections::Sink},
        keys,
        subscribers::definition::{self, Definition},
    },
    storage::{
        StateStore, StateValue,
        registry::{FULL_CHECK_INTERVAL, announced_changes},
    },
};

/// The prefixes that have a registry, which announces each change on a shared store.
pub(super) const DEFINITIONS: [&str; 3] =
    [definition::DEFINITION_PREFIX, alerts::SETTINGS_PREFIX, keys::STATE_PREFIX];

/// Remembers which version of each value the backup has, by prefix.
#[derive(Default)]
pub(super) struct StateCopy(HashMap<&'static str, KnownValues>);

struct KnownValues {
    versions: HashMap<String, u64>,
    /// The count of the prefix's writes, from before the versions were read.
    write_count: Option<u64>,
    at: Instant,
}

impl StateCopy {
    /// Writes what has changed under `prefix`, and returns whether anything has. The first call for a
    /// prefix replaces whatever the backup has under it.
    pub async fn write(&mut self, writer: &mut Writer<'_>, prefix: &'static str) -> Result<bool> {
        let store: &dyn StateStore = writer.store;
        let (at, write_count) = (Instant::now(), write_count(store, prefix).await?);
        let Some(known) = self.0.get_mut(prefix) else {
            writer.sink.put(Line::Cleared(prefix.into())).await?;
            let mut values = store.state(prefix).await?;
            values.sort_unstable_by(|a, b| a.key.cmp(&b.key));
            let mut known = KnownValues { versions: HashMap::new(), write_count, at };
            known.write_values(writer, values).await?;
            self.0.insert(prefix, known);
            return Ok(true);
        };
        // A node of a shared store may have died before it could announce its change.
        let is_check_due = writer.store.is_shared() && known.at.elapsed() >= FULL_CHECK_INTERVAL;
        if write_count.is_some() && write_count == known.write_count && !is_check_due {
            return Ok(false);
        }

        (known.at, known.write_count) = (at, write_count);
        let current: HashMap<_, _> = store.state_versions(prefix).await?.into_iter().collect();
        let deleted = known.versions.extract_if(|key, _| !current.contains_key(key));
        let deleted: Vec<_> = deleted.map(|(key, _)| Line::Deleted(key)).collect();
        let changed =
            current.into_iter().filter(|(key, version)| known.versions.get(key) != Some(version));
        let changed: Vec<_> = changed.map(|(key, _)| key).collect();
        let has_changed = !(changed.is_empty() && deleted.is_empty());
        for line in deleted {
            writer.sink.put(line).await?;
        }
        known.write_values(writer, store.state_values(prefix, &changed).await?).await?;
        Ok(has_changed)
    }
}

impl KnownValues {
    async fn write_values(
        &mut self,
        writer: &mut Writer<'_>,
        values: Vec<StateValue>,
    ) -> Result<()> {
        for value in values {
            self.versions.insert(value.key.clone(), value.version);
            writer.sink.put(Line::State(without_file_secrets(value))).await?;
        }
        Ok(())
    }
}

/// Returns a number that changes with each write under `prefix`, if there is such a number.
async fn write_count(store: &dyn StateStore, prefix: &str) -> Result<Option<u64>> {
    match store.state_write_count(prefix) {
        None if DEFINITIONS.contains(&prefix) => Ok(Some(announced_changes(store, prefix).await?)),
        count => Ok(count),
    }
}

/// A definition that cannot be parsed is kept as it is.
fn without_file_secrets(mut value: StateValue) -> StateValue {
    if value.key.starts_with(definition::DEFINITION_PREFIX)
        && let Ok(definition) = Definition::for_backup(&value.value)
    {
        value.value = json::to_string(&definition);
    }
    value
}
