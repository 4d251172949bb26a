//! The composition root: the only place that picks a back end and wires the planes together.

mod backend;
mod backend_choice;
mod backup;
mod restore;
mod setup;
mod stored_streams;
mod stream;
mod streams;

use std::{
    io,
    net::{SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use tokio_util::sync::CancellationToken;

use crate::{
    features::keys::Keyring,
    http::{Api, Routes, Server, answer_during},
    ingestion, observation,
    runtime::{
        outage::OpenError,
        supervisor::{Aborted, Phase, Supervisor},
    },
};
pub use backend::Backend;
pub use backup::{TransferError, branch, export, import};
pub use restore::{RestoreOutcome, restore};
pub use setup::Setup;
pub use stream::Handlers;
use stream::Stream;
use streams::Streams;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error("cannot listen on {0}: {1}. Set HOST or PORT")]
    Listen(String, io::Error),
}

/// A node that is serving.
pub struct App {
    address: SocketAddr,
    supervisor: Supervisor,
    streams: Arc<Streams>,
    drain: Duration,
}

impl App {
    /// Starts the store, the broker, the relay, the consumers and HTTP, in that order.
    pub async fn start(
        setup: &Setup,
        handlers: Handlers,
        shutdown: CancellationToken,
    ) -> Result<Self, StartError> {
        let (config, http) = (&setup.config, &setup.config.settings.http);
        let cannot_listen =
            |error| StartError::Listen(format!("{}:{}", http.host, http.port), error);
        let listen = || TcpListener::bind((http.host.as_str(), http.port)).map_err(cannot_listen);
        let backend = match config.backup {
            Some(_) => {
                answer_during(listen()?, Backend::open(setup)).await.map_err(cannot_listen)??
            }
            None => Backend::open(setup).await?,
        };
        let keyring = Arc::new(Keyring::new(backend.store.clone(), &config.keys));
        keyring.refresh().await.map_err(|error| OpenError::Unreachable(error.with_advice()))?;
        keyring.check_not_exposed().map_err(OpenError::Refused)?;
        let listener = listen()?;
        let address = listener.local_addr().map_err(cannot_listen)?;

        let supervisor = Supervisor::new(shutdown.clone());
        let starting = Streams::start(setup, backend, handlers, &supervisor);
        let streams = Arc::new(match config.backup {
            Some(_) => {
                let listener = listener.try_clone().map_err(cannot_listen)?;
                answer_during(listener, starting).await.map_err(cannot_listen)??
            }
            None => starting.await?,
        });
        let (tasks, responses) = (&streams.main.tasks, streams.shared.responses.clone());
        tasks.spawn(Phase::Consumers, "keys", keyring.clone(), Keyring::run);
        tasks.spawn(Phase::Intake, "key expiry", keyring.clone(), Keyring::remove_expired);

        let overview = streams.clone();
        let add_routes = Box::new(move |routes: &mut Routes<'_>| {
            Stream::add_routes(routes);
            Keyring::add_routes(routes);
            observation::add_node_routes(routes, overview.clone());
        });
        let api = Api {
            add_routes,
            write_error: |request, problem| {
                ingestion::write_error(request, problem)
                    .or_else(|| observation::write_error(request, problem))
            },
            keyring,
            streams: streams.clone(),
        };
        let server = Server::new(listener, config, api, responses, &streams.main.metrics, shutdown);
        tasks.spawn_draining(Phase::Intake, "http", Arc::new(server), Server::run);
        Ok(Self { address, supervisor, streams, drain: config.settings.lifecycle.drain })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until the shutdown token is cancelled, then stops in the reverse order.
    pub async fn run(self) -> Result<(), Aborted> {
        let ended = self.supervisor.run(self.drain).await;
        self.streams.close().await;
        ended
    }
}
