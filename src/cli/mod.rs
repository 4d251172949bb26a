//! Arguments, signals and exit codes.

mod exit;
mod serve;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;

use crate::config::{Config, Environment};
use exit::Failure;

/// A self-hosted event pipeline. With no command, it serves.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// A TOML file of settings. The environment overrides it
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    match run(arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

fn run(arguments: Arguments) -> Result<(), Failure> {
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        Some((name.into_string().ok()?, value.into_string().ok()?))
    };
    let environment: Environment = std::env::vars_os().filter_map(text).collect();
    let config = || Config::load(arguments.config.as_deref(), &environment);
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let outcome = runtime.block_on(async { serve::run(config()?).await });
    runtime.shutdown_background();
    outcome
}
