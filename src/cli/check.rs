//! `throughline check`.

use std::path::PathBuf;

use super::{
    Failure,
    input::{self, Item},
    output::{self, printable},
};
use crate::{
    app::Setup,
    config::Config,
    event::{excerpt, json},
    ingestion::{Logs, MemberOverrides, Preview, preview},
};

#[derive(clap::Args)]
pub(super) struct Check {
    /// Events as JSON or JSON lines, or - for standard input
    samples: Option<PathBuf>,
    /// Read the samples as log records, as POST /logs does
    #[arg(long, requires = "samples")]
    logs: bool,
    /// The member that holds a log record's time, as a dotted path
    #[arg(long, requires = "logs", value_name = "MEMBER")]
    time: Option<String>,
    /// The member that holds its level
    #[arg(long, requires = "logs", value_name = "MEMBER")]
    level: Option<String>,
    /// The member that holds its message
    #[arg(long, requires = "logs", value_name = "MEMBER")]
    body: Option<String>,
}

pub(super) fn run(
    setup: &Setup,
    Check { samples, logs, time, level, body }: Check,
) -> Result<(), Failure> {
    let (config, settings) = (&setup.config, &setup.config.settings);
    output::line(format_args!(
        "The configuration is valid: {} back end; declared types: {}, rules: {}, record kinds: {}, subscribers: {}, alerts: {}, keys: {}, streams: {}.",
        setup.backend_name(),
        settings.types.keys().filter(|name| *name != "*").count(),
        settings.rules.len(),
        settings.records.len(),
        setup.streams().map(|stream| stream.config.subscribers.len()).sum::<usize>(),
        settings.alerts.len(),
        config.keys.len(),
        setup.streams().count(),
    ))?;
    setup.warnings.iter().for_each(|warning| eprintln!("Warning: {warning}."));
    let Some(samples) = samples else { return Ok(()) };

    let logs = logs.then(|| Logs::new(None, &MemberOverrides { time, level, body }));
    let (input, progress) = input::open(&samples)?;
    progress.set_draw_target(indicatif::ProgressDrawTarget::hidden());
    let (mut all, mut refused, mut printed) = (0, 0, Ok(()));
    input::each_record(input, |Item { line, json }| {
        let preview = json.and_then(|json| preview(&config.catalog, logs.as_ref(), &json));
        (all, refused) = (all + 1, refused + usize::from(preview.is_err()));
        let verdict = preview.map_or_else(|why| format!("refused: {why}"), |p| classify(config, p));
        printed = output::line(format_args!("line {line}: {}", printable(&verdict)));
        printed.is_ok()
    })?;
    printed?;
    let hint = if logs.is_none() && refused == all { ". For a log file, add --logs" } else { "" };
    match refused {
        0 => Ok(()),
        _ => Err(Failure::new(format!("{refused} of {all} events would be refused{hint}"))),
    }
}

fn classify(config: &Config, Preview { mut entry, explanation }: Preview) -> String {
    let mut failures = String::new();
    config.classifier.apply(&mut entry, |rule, cause| {
        failures += &format!("; rule {rule} failed, so does not match: {cause}")
    });
    let (raw, processed) = (entry.raw, entry.processed);
    let (class, tags) = (processed.classification.as_str(), json::to_string(&processed.tags));
    match (explanation, raw.payload.view().pick(["body"])) {
        (Some(explanation), [Some(body)]) => {
            format!("{class}: {explanation}: {}, tags {tags}{failures}", excerpt(body.get(), 60))
        }
        _ => {
            let subject = json::to_string(&processed.subject);
            format!("{class}: type {}, tags {tags}, subject {subject}{failures}", raw.type_name)
        }
    }
}
