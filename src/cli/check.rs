//! `throughline check`.

use std::path::Path;

use serde_json::value::RawValue;

use super::{
    Failure,
    input::{self, Item},
    output::{self, printable},
};
use crate::{
    config::{Backend, Config},
    event::{Arrival, Refusal, json},
};

pub(super) fn run(config: &Config, samples: Option<&Path>) -> Result<(), Failure> {
    let settings = &config.settings;
    output::line(format_args!(
        "The configuration is valid: {} back end; declared types: {}, rules: {}, record kinds: {}, subscribers: {}, keys: {}.",
        if matches!(config.backend, Backend::Embedded { .. }) { "embedded" } else { "services" },
        settings.types.len(),
        settings.rules.len(),
        settings.records.len(),
        config.subscribers.len(),
        config.keys.len(),
    ))?;
    config.warnings.iter().for_each(|warning| eprintln!("Warning: {warning}."));
    let Some(samples) = samples else { return Ok(()) };

    let (input, progress) = input::open(samples)?;
    progress.set_draw_target(indicatif::ProgressDrawTarget::hidden());
    let (mut all, mut refused, mut printed) = (0, 0, Ok(()));
    input::each_event(input, |Item { line, json }| {
        let verdict = json.and_then(|json| classify(config, &json));
        (all, refused) = (all + 1, refused + usize::from(verdict.is_err()));
        let verdict = verdict.unwrap_or_else(|refusal| format!("refused: {refusal}"));
        printed = output::line(format_args!("line {line}: {}", printable(&verdict)));
        printed.is_ok()
    })?;
    printed?;
    match refused {
        0 => Ok(()),
        _ => Err(Failure::new(format!("{refused} of {all} events would be refused"))),
    }
}

fn classify(config: &Config, raw: &RawValue) -> Result<String, Refusal> {
    let (event, arrival) = (config.catalog.compact(raw)?, Arrival::now(None));
    let submission = config.catalog.validate(event.view())?;
    let id = submission.id.unwrap_or_default();
    let (mut entry, mut failures) =
        (submission.into_draft(id, &arrival, arrival.at).entry, String::new());
    config.classifier.apply(&mut entry, |rule, cause| {
        failures += &format!("; rule {rule} failed, so does not match: {cause}")
    });
    let processed = entry.processed;
    Ok(format!(
        "{}: type {}, tags {}, subject {}{failures}",
        processed.classification.as_str(),
        entry.raw.type_name,
        json::to_string(&processed.tags),
        json::to_string(&processed.subject),
    ))
}
