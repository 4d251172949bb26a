//! `throughline export` and `throughline import`.

use std::{io, path::PathBuf};

use uuid::Uuid;

use super::{Failure, input, output};
use crate::{
    app::{self, Setup},
    config::MAIN_STREAM,
    features::backup::{self, Contents, Exported},
};

#[derive(clap::Args)]
pub(super) struct Export {
    /// The stream to write. Each has a backup of its own
    #[arg(long, value_name = "NAME", default_value = MAIN_STREAM)]
    stream: String,
}

pub(super) async fn export(setup: &Setup, Export { stream }: Export) -> Result<(), Failure> {
    let progress = output::progress(Some(0), output::Unit::Entries);
    let found = match setup.unconfigured_streams().await {
        // A stream on services of its own can be exported while those of `main` are down.
        Err(error) if stream != MAIN_STREAM && setup.stream(&stream).is_ok() => {
            eprintln!("Warning: the store may have streams that the configuration lacks: {error}.");
            Default::default()
        }
        found => found?,
    };
    let unconfigured = found.contains(&stream).then(|| setup.unconfigured_stream(&stream));
    let names = setup.streams().map(|other| other.config.stream.clone()).chain(found);
    let lacks_streams = names.filter(|name| *name != stream).collect();
    let setup = unconfigured.as_ref().map_or_else(|| setup.stream(&stream), Ok)?;
    let contents = Contents { lacks_streams, stream };
    if let others @ [_, ..] = &*contents.lacks_streams {
        eprintln!(
            "Warning: this backup lacks the streams {}. Export each with --stream.",
            others.join(", ")
        );
    }
    let exported = app::export(setup, contents, io::stdout(), &progress).await;
    progress.finish_and_clear();

    let (Exported { head, losses }, warnings) = exported?;
    eprintln!("Exported the log up to seq {head}.");
    warnings.iter().for_each(|warning| eprintln!("Warning: {warning}."));
    if losses.is_empty() {
        return Ok(());
    }
    Err(Failure::new(format!(
        "the store is damaged. The backup holds all the rest, and can be imported. It lacks:\n  {}",
        losses.join("\n  ")
    )))
}

#[derive(clap::Args)]
pub(super) struct Import {
    /// What `throughline export` wrote; - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Give the log a new id. Use it for a backup that is older than what readers have seen, so
    /// that they notice
    #[arg(long)]
    new_log_id: bool,
    /// The stream to read it into [default: the one that it was taken of]
    #[arg(long, value_name = "NAME")]
    stream: Option<String>,
}

impl Import {
    pub async fn run(self, setup: &Setup) -> Result<(), Failure> {
        let (mut input, progress) = input::open(&self.file)?;
        let header = backup::read_header(&mut input).map_err(Failure::new)?;
        let is_new_log = self.new_log_id || header.needs_new_log_id;
        let (log, head) = (if is_new_log { Uuid::new_v4() } else { header.log }, header.head);

        let setup = setup.stream(self.stream.as_ref().unwrap_or(&header.contents.stream))?;
        let others = header.contents.lacks_streams.join(", ");
        let imported = app::import(setup, header, log, &mut input).await;
        progress.finish_and_clear();
        imported?;
        eprintln!("Imported the log {log} up to seq {head}.");
        if !others.is_empty() {
            eprintln!("Warning: this backup lacks the streams {others}.");
        }
        Ok(())
    }
}
