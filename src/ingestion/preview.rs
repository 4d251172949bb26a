//! A dry run of ingesting one record, for `throughline check`.

use serde_json::value::RawValue;

use super::{
    Logs, Stop,
    formats::offer_event,
    ids::Fingerprint,
    intake::{Intake, IntakeOptions, Keep},
};
use crate::{
    event::{Arrival, Catalog, Entry},
    features::keys::Access,
};

pub struct Preview {
    /// Classified by its type alone.
    pub entry: Entry,
    /// Where a log record's time, level and body came from.
    pub explanation: Option<String>,
}

/// Reads a record as `POST /events` would, or as `POST /logs`. The error says why it is refused.
pub fn preview(catalog: &Catalog, logs: Option<&Logs>, raw: &RawValue) -> Result<Preview, String> {
    let options = IntakeOptions {
        catalog,
        arrival: &Arrival::now(None),
        access: &Access::default(),
        idempotency_key: None,
        fingerprint: Some(Fingerprint::of(&[], "")),
        keep: Keep::DraftsAndExplanation,
        max_events: 1,
        max_bytes: usize::MAX,
        handover_bytes: 0,
    };
    let mut intake = Intake::new(options, raw.get().len());
    let offered = intake.with_compact(raw, |intake, record| match logs {
        Some(logs) => logs.offer(record, intake),
        None => offer_event(intake, record),
    });
    if let Err(Stop::Refused(problem)) = offered {
        return Err(problem.detail);
    }
    let mut batch = intake.finish();
    match batch.drafts.pop() {
        Some((_, draft)) => Ok(Preview { entry: draft.entry, explanation: batch.explanation }),
        None => Err(batch.rejected.iter().map(ToString::to_string).collect()),
    }
}
