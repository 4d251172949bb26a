//! `throughline export` and `throughline import`.

use std::{io, path::PathBuf};

use super::{ALL_STREAMS, Failure, input, output};
use crate::{
    app::{self, Setup},
    config::MAIN_STREAM,
    features::backup::{self, Contents, Exported, Header, Relation},
};

#[derive(clap::Args)]
pub(super) struct Export {
    /// The stream to write, or `all` for every stream in one file
    #[arg(long, value_name = "NAME", default_value = MAIN_STREAM)]
    stream: String,
}

impl Export {
    pub async fn run(self, setup: &Setup) -> Result<(), Failure> {
        let stream = self.stream;
        let unconfigured = match setup.unconfigured_streams().await {
            // A stream on services of its own can be exported while those of `main` are down.
            Err(error) if stream != MAIN_STREAM && setup.stream(&stream).is_ok() => {
                eprintln!(
                    "Warning: the store may have streams that the configuration lacks: {error}."
                );
                Default::default()
            }
            found => found?,
        };
        if stream != ALL_STREAMS && !unconfigured.contains(&stream) {
            setup.stream(&stream)?;
        }
        let names = setup.streams().map(|other| other.config.stream.clone()).chain(unconfigured);
        let (wanted, lacks_streams): (Vec<_>, Vec<_>) =
            names.partition(|name| stream == ALL_STREAMS || *name == stream);
        if !lacks_streams.is_empty() {
            eprintln!(
                "Warning: this backup lacks the streams {}. Export them with --stream all.",
                lacks_streams.join(", ")
            );
        }

        let mut losses = Vec::new();
        for (place, name) in wanted.iter().enumerate() {
            let followed_by = wanted[place + 1..].to_vec();
            let contents = Contents {
                stream: name.clone(),
                lacks_streams: lacks_streams.clone(),
                followed_by,
            };
            let label = if wanted.len() > 1 { format!(" of {name}") } else { String::new() };
            let lost = export_stream(&setup.any_stream(name)?, contents, &label).await?;
            losses.extend(lost.into_iter().map(|loss| format!("{loss}{label}")));
        }
        if losses.is_empty() {
            return Ok(());
        }
        Err(Failure::new(format!(
            "the store is damaged. The backup holds all the rest, and can be imported. It lacks:\n  {}",
            losses.join("\n  ")
        )))
    }
}

/// Returns what could not be read. `label` names the stream in messages.
async fn export_stream(
    setup: &Setup,
    contents: Contents,
    label: &str,
) -> Result<Vec<String>, Failure> {
    let progress = output::progress(Some(0), output::Unit::Entries);
    let exported = app::export(setup, contents, io::stdout(), &progress).await;
    progress.finish_and_clear();
    let (Exported { head, losses }, warnings) = exported?;
    eprintln!("Exported the log{label} up to seq {head}.");
    warnings.iter().for_each(|warning| eprintln!("Warning: {warning}."));
    Ok(losses)
}

#[derive(clap::Args)]
pub(super) struct Import {
    /// What `throughline export` wrote; - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Make a log that is unrelated to the exported one, for a copy. No cursor of that log is valid in it
    #[arg(long)]
    new_log_id: bool,
    /// The stream to read it into [default: each stream into the one that it was taken of]
    #[arg(long, value_name = "NAME")]
    stream: Option<String>,
}

impl Import {
    pub async fn run(self, setup: &Setup) -> Result<(), Failure> {
        let (mut input, progress) = input::open(&self.file)?;
        let relation = if self.new_log_id { Relation::Unrelated } else { Relation::Branch };
        let mut header = backup::read_header(&mut input).map_err(Failure::new)?;
        let is_whole_node = !header.contents.followed_by.is_empty();
        let renamed = self.stream.filter(|name| name != ALL_STREAMS);
        if is_whole_node && renamed.is_some() {
            return Err(Failure::new("this file has several streams, so --stream cannot be given"));
        }
        let (exported_at, lacks) = (header.exported_at, header.contents.lacks_streams.join(", "));
        loop {
            let Contents { stream, followed_by, .. } = header.contents.clone();
            let stream = renamed.clone().unwrap_or(stream);
            if !is_whole_node {
                setup.stream(&stream)?;
            }
            let imported =
                app::import(&setup.any_stream(&stream)?, header, relation, &mut input).await;
            progress.finish_and_clear();
            let Header { log, head, .. } = imported?;
            eprintln!("Imported {stream} as the log {log}, up to seq {head}.");
            if followed_by.is_empty() {
                break;
            }
            header = backup::read_header(&mut input).map_err(|_| {
                Failure::new(format!(
                    "the file is cut short, and lacks the streams {}",
                    followed_by.join(", ")
                ))
            })?;
        }
        if !lacks.is_empty() {
            eprintln!("Warning: this backup lacks the streams {lacks}.");
        }
        eprintln!(
            "Note: the export was taken at {exported_at:.0}. Keys that were revoked since then work \
             again, and what was erased since then is back. Revoke and erase them again."
        );
        Ok(())
    }
}
