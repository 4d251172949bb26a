//! Arguments, signals and exit codes.

mod alerts;
mod backup;
mod check;
mod client;
mod dead_letters;
mod demo;
mod entries;
mod erase;
mod exit;
mod export;
mod filter;
mod input;
mod keys;
mod listing;
mod output;
mod questions;
mod send;
mod serve;
mod subscribers;
mod tail;
mod trial;

use std::{ffi::OsString, path::PathBuf, process::ExitCode};

use clap::{Parser, Subcommand};

use crate::{app::Setup, config::Environment};
use client::Remote;
use exit::Failure;

/// The value of `--stream` that stands for every stream.
const ALL_STREAMS: &str = "all";

/// A self-hosted event pipeline. With no command, it serves.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// A TOML file of settings. The environment overrides it
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Check the configuration, and try sample events or a log file on it, without touching any service
    Check(check::Check),
    /// Send a file of events, of any size
    Send(send::Send),
    /// Follow the feed
    Tail(tail::Tail),
    /// Print the stored entries that have some words, newest first
    Search(questions::Search),
    /// Count entries, by time and by key
    Counts(questions::Counts),
    /// Print each subject's latest entry
    Latest(questions::Latest),
    /// List, make and delete alerts
    Alerts(alerts::Alerts),
    /// Show what a rule or an alert would have done with the stored events
    Try(Box<trial::Trial>),
    /// Send sample traffic
    Demo(demo::Demo),
    /// Make, inspect and steer webhooks and pulled subscribers
    Subscribers(Box<subscribers::Subscribers>),
    /// Make, list and revoke keys
    Keys(keys::Keys),
    /// List, replay or discard dead letters
    DeadLetters(dead_letters::DeadLetters),
    /// Erase the entries that match a filter, and every copy of them
    Erase(erase::Erase),
    /// Write a stream, or all streams, to standard output
    Export(export::Export),
    /// Read an export into an empty store
    Import(export::Import),
    /// Check the continuous backup
    #[command(subcommand)]
    Backup(backup::BackupCommand),
    /// Read the continuous backup into an empty store
    Restore(backup::Restore),
    /// Give the log a new id after a disk snapshot was brought back, so that readers notice
    Branch(backup::StreamChoice),
    /// Exit with 0 if a node is ready, and with 1 if not
    Health(Remote),
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = tokio::runtime::Builder::new_multi_thread().enable_all().build().map(|runtime| {
        let outcome = runtime.block_on(run(arguments));
        runtime.shutdown_background();
        outcome
    });
    outcome.map_err(Failure::from).flatten().map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

async fn run(Arguments { config: file, command }: Arguments) -> Result<(), Failure> {
    let text = |(name, value): (OsString, OsString)| {
        Some((name.into_string().ok()?, value.to_string_lossy().into()))
    };
    let environment: Environment = std::env::vars_os().filter_map(text).collect();
    let setup = || Setup::load(file.as_deref(), &environment);
    match command {
        None => serve::run(setup()?).await,
        Some(Command::Check(check)) => check::run(&setup()?, check),
        Some(Command::Erase(erase)) => erase.run().await,
        Some(Command::Export(export)) => export.run(&setup()?).await,
        Some(Command::Backup(backup)) => backup.run(&setup()?).await,
        Some(Command::Restore(restore)) => restore.run(&setup()?).await,
        Some(Command::Branch(streams)) => backup::branch(&setup()?, streams).await,
        Some(Command::Import(import)) => import.run(&setup()?).await,
        Some(Command::Send(send)) => send.run().await,
        Some(Command::Tail(tail)) => tail.run().await,
        Some(Command::Search(search)) => search.run().await,
        Some(Command::Counts(counts)) => counts.run().await,
        Some(Command::Latest(latest)) => latest.run().await,
        Some(Command::Alerts(alerts)) => alerts.run().await,
        Some(Command::Try(trial)) => trial.run(file.as_deref(), &environment).await,
        Some(Command::Demo(demo)) => demo.run().await,
        Some(Command::Subscribers(subscribers)) => subscribers.run().await,
        Some(Command::Keys(keys)) => keys.run().await,
        Some(Command::DeadLetters(letters)) => letters.run().await,
        Some(Command::Health(remote)) => remote.connect()?.check_ready().await,
    }
}
