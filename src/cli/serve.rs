//! `throughline`, with no command.

use std::{
    io::{self, IsTerminal},
    net::SocketAddr,
    path::Path,
    process::Command,
};

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::Failure;
use crate::{
    app::{App, Handlers, Setup},
    http,
};

pub(super) async fn run(setup: Setup) -> Result<(), Failure> {
    start_logging(setup.config.settings.log.level);
    setup.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    http::raise_file_limit();
    let shutdown = on_signal()?;
    let start = App::start(&setup, Handlers::new(), shutdown.clone());
    let Some(app) = shutdown.run_until_cancelled(start).await else { return Ok(()) };
    let app = app?;
    announce(&setup, app.address());
    app.run().await?;
    tracing::info!("stopped");
    Ok(())
}

/// Only this crate's lines are logged: a driver may log a protocol frame that contains a secret.
fn start_logging(level: tracing::Level) {
    let lines = tracing_subscriber::fmt::layer().with_target(false).log_internal_errors(false);
    let lines = if io::stdout().is_terminal() {
        lines.boxed()
    } else {
        lines.json().flatten_event(true).with_current_span(false).boxed()
    };
    tracing_subscriber::registry()
        .with(Targets::new().with_target("throughline", level))
        .with(lines)
        .init();
}

fn on_signal() -> io::Result<CancellationToken> {
    let hangup = (!is_hangup_ignored()).then(SignalKind::hangup);
    let shutdown = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()].into_iter().chain(hangup) {
        let (mut signal, shutdown) = (signal(kind)?, shutdown.clone());
        tokio::spawn(async move {
            signal.recv().await;
            shutdown.cancel();
        });
    }
    Ok(shutdown)
}

/// `nohup` starts a process with SIGHUP ignored, and a handler would undo that. There is no safe
/// call that reads a signal's disposition, but a child inherits it: the shell survives a SIGHUP of
/// its own only if that is ignored.
fn is_hangup_ignored() -> bool {
    let shell = Command::new("/bin/sh").args(["-c", "kill -HUP $$"]).env_clear().output();
    shell.is_ok_and(|ended| ended.status.success())
}

fn announce(setup: &Setup, address: SocketAddr) {
    let at = if address.ip().is_unspecified() {
        format!("localhost:{}", address.port())
    } else {
        address.to_string()
    };
    tracing::info!(
        %address,
        backend = setup.backend_name(),
        data_dir = setup.data_dir().and_then(Path::to_str),
        "ready: POST events to http://{at}/events, listen at ws://{at}/ws, and watch at http://{at}/"
    );
}
