//! `throughline export` and `throughline import`.

use std::{io, path::PathBuf};

use uuid::Uuid;

use super::{Failure, input, output};
use crate::{
    app::{self, Setup},
    backup::{self, Exported},
};

pub(super) async fn export(setup: &Setup) -> Result<(), Failure> {
    let progress = output::progress(Some(0), false);
    let exported = app::export(setup, io::stdout(), &progress).await;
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
}

impl Import {
    pub async fn run(self, setup: &Setup) -> Result<(), Failure> {
        let (mut input, progress) = input::open(&self.file)?;
        let header = backup::read_header(&mut input).map_err(Failure::new)?;
        let is_new_log = self.new_log_id || header.needs_new_log_id;
        let (log, head) = (if is_new_log { Uuid::new_v4() } else { header.log }, header.head);

        let imported = app::import(setup, header, log, &mut input).await;
        progress.finish_and_clear();
        imported?;
        eprintln!("Imported the log {log} up to seq {head}.");
        Ok(())
    }
}
