//! `throughline`, with no command.

use std::{
    io::{self, IsTerminal},
    net::SocketAddr,
};

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::Failure;
use crate::{
    app::{App, Handlers},
    config::{Backend, Config},
};

pub(super) async fn run(config: Config) -> Result<(), Failure> {
    start_logging(config.settings.log.level);
    let shutdown = on_signal()?;
    let start = App::start(&config, Handlers::new(), shutdown.clone());
    let Some(app) = shutdown.run_until_cancelled(start).await else { return Ok(()) };
    let app = app?;
    announce(&config, app.address());
    app.run().await?;
    tracing::info!("stopped");
    Ok(())
}

/// Only our own lines are logged: a driver's may show a frame, and so a secret.
fn start_logging(level: tracing::Level) {
    let lines = tracing_subscriber::fmt::layer().with_target(false).log_internal_errors(false);
    let lines = match io::stdout().is_terminal() {
        true => lines.boxed(),
        false => lines.json().flatten_event(true).with_current_span(false).boxed(),
    };
    tracing_subscriber::registry()
        .with(Targets::new().with_target("throughline", level))
        .with(lines)
        .init();
}

fn on_signal() -> io::Result<CancellationToken> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let shutdown = CancellationToken::new();
    let token = shutdown.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        token.cancel();
    });
    Ok(shutdown)
}

fn announce(config: &Config, address: SocketAddr) {
    let at = match address.ip().is_unspecified() {
        true => format!("localhost:{}", address.port()),
        false => address.to_string(),
    };
    let (backend, data_dir) = match &config.backend {
        Backend::Embedded { data_dir } => ("embedded", data_dir.to_str()),
        Backend::Services { .. } => ("services", None),
    };
    tracing::info!(
        %address,
        backend,
        data_dir,
        "ready: POST events to http://{at}/events, listen at ws://{at}/ws, and watch at http://{at}/"
    );
}
