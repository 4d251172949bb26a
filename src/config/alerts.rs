//! Alerts, from the file and over HTTP. Both take the same settings, under the same checks.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Checker, plain_name, values::duration};
use crate::event::{Filter, FilterSpec, Grouping, Violation};

const SHORTEST: Duration = Duration::from_millis(100);
const MAX_DESCRIPTION_BYTES: usize = 1000;
const LONGEST: Duration = Duration::from_hours(366 * 24);

/// Give `above` and `window`, or `silent_for`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(expecting = "a table", deny_unknown_fields, default)]
pub struct AlertSettings {
    #[serde(skip_serializing)]
    pub stream: Option<String>,
    /// What is wrong when it fires. Its events carry this text, of up to 1,000 bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// By default, every event.
    pub filter: FilterSpec,
    /// As in `/counts`. Each key fires by itself.
    pub by: Option<String>,
    /// It fires on more than this many events within `window`.
    pub above: Option<u64>,
    #[serde(serialize_with = "humantime_serde::serialize", deserialize_with = "duration")]
    #[schema(value_type = Option<String>)]
    pub window: Option<Duration>,
    /// It fires when a key that it has seen is not seen for this long.
    #[serde(serialize_with = "humantime_serde::serialize", deserialize_with = "duration")]
    #[schema(value_type = Option<String>)]
    pub silent_for: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
pub enum Trigger {
    Above { count: u64, window: Duration },
    Silence(Duration),
}

pub struct AlertSpec {
    pub name: String,
    pub settings: AlertSettings,
    pub filter: Filter,
    pub by: Grouping,
    pub trigger: Trigger,
}

impl AlertSpec {
    pub fn compile(name: &str, settings: AlertSettings) -> Result<Self, Violation> {
        Self::compile_with(name, settings, FilterSpec::compile)
    }

    /// See [`FilterSpec::compile_stored`].
    pub fn compile_stored(name: &str, settings: AlertSettings) -> Result<Self, Violation> {
        Self::compile_with(name, settings, FilterSpec::compile_stored)
    }

    fn compile_with(
        name: &str,
        settings: AlertSettings,
        compile_filter: fn(&FilterSpec) -> Result<Filter, Violation>,
    ) -> Result<Self, Violation> {
        plain_name(name).map_err(|wrong| Violation::new("", wrong.to_string()))?;
        if settings.description.as_ref().is_some_and(|text| text.len() > MAX_DESCRIPTION_BYTES) {
            let detail = format!("must be at most {MAX_DESCRIPTION_BYTES} bytes");
            return Err(Violation::new("/description", detail));
        }
        let bounded = |pointer, time: Duration| {
            let wrong = || Violation::new(pointer, "must be from 100ms to 366d");
            (SHORTEST..=LONGEST).contains(&time).then_some(time).ok_or_else(wrong)
        };
        let trigger = match (settings.above, settings.window, settings.silent_for) {
            (Some(count), Some(window), None) => {
                Trigger::Above { count, window: bounded("/window", window)? }
            }
            (None, None, Some(time)) => Trigger::Silence(bounded("/silent_for", time)?),
            (_, _, Some(_)) => {
                return Err(Violation::new("/silent_for", "cannot be given with above or window"));
            }
            (Some(_), None, None) => return Err(Violation::new("/window", "is needed with above")),
            (None, _, None) => {
                return Err(Violation::new(
                    "/above",
                    "is needed with window, unless silent_for is given",
                ));
            }
        };
        let in_filter =
            |Violation { pointer, detail }| Violation::new(format!("/filter{pointer}"), detail);
        let by = settings.by.as_deref().map(str::parse).transpose();
        Ok(Self {
            name: name.into(),
            filter: compile_filter(&settings.filter).map_err(in_filter)?,
            by: by.map_err(|wrong| Violation::new("/by", wrong))?.unwrap_or_default(),
            trigger,
            settings,
        })
    }
}

pub(super) fn specs(
    all: &BTreeMap<String, AlertSettings>,
    check: &mut Checker<'_>,
) -> BTreeMap<String, Arc<AlertSpec>> {
    let specs = all.iter().filter_map(|(name, given)| {
        let report = |violation| check.report_within(&["alerts", name], &violation);
        Some((
            name.clone(),
            Arc::new(AlertSpec::compile(name, given.clone()).map_err(report).ok()?),
        ))
    });
    specs.collect()
}
