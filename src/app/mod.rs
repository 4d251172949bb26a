//! The composition root: the only place that picks a back end and wires the planes together.

mod backend;
mod backend_choice;
mod backup;
mod setup;
mod stream;

use std::{
    io,
    net::{SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use tokio_util::sync::CancellationToken;

use crate::{
    health::Health,
    http::{Api, RequestBudget, Routes, Server},
    ingestion,
    keys::Keyring,
    metrics::Metrics,
    observation,
    outage::OpenError,
    supervisor::{Aborted, Phase, Supervisor},
};
pub use backend::Backend;
pub use backup::{TransferError, export, import};
pub use setup::Setup;
pub use stream::Handlers;
use stream::{Stream, StreamContext};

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
    stream: Arc<Stream>,
    drain: Duration,
}

impl App {
    /// Starts the store, the broker, the relay, the consumers and HTTP, in that order.
    pub async fn start(
        setup: &Setup,
        handlers: Handlers,
        shutdown: CancellationToken,
    ) -> Result<Self, StartError> {
        let (config, backend) = (&setup.config, Backend::open(setup).await?);
        let keyring = Arc::new(Keyring::new(backend.store.clone(), &config.keys));
        keyring.refresh().await.map_err(|error| OpenError::Unreachable(error.with_advice()))?;
        keyring.check_not_exposed().map_err(OpenError::Refused)?;
        let http = &config.settings.http;
        let cannot_listen =
            |error| StartError::Listen(format!("{}:{}", http.host, http.port), error);
        let listener = TcpListener::bind((http.host.as_str(), http.port)).map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;

        let supervisor = Supervisor::new(shutdown.clone());
        let (health, metrics) = (Arc::new(Health::default()), Arc::new(Metrics::default()));
        let context = StreamContext {
            config,
            backend,
            prefetch: config.settings.worker.prefetch.unwrap_or(setup.backend.default_prefetch()),
            tasks: supervisor.spawner(health.clone(), metrics.clone()),
            requests: Arc::new(RequestBudget::new(&config.settings.limits, health.clone())),
            responses: Arc::default(),
            health,
            metrics,
        };
        let stream = Arc::new(Stream::start(&context, handlers).await?);

        context.tasks.spawn(Phase::Consumers, "keys", keyring.clone(), Keyring::run);
        context.tasks.spawn(Phase::Intake, "key expiry", keyring.clone(), Keyring::remove_expired);

        let served = stream.clone();
        let add_routes = Box::new(move |routes: &mut Routes<'_>| {
            served.add_routes(routes);
            Keyring::add_routes(routes);
            observation::add_node_routes(routes);
        });
        let api = Api { add_routes, write_error: ingestion::write_error, keyring };
        let server =
            Server::new(listener, config, api, context.responses, &context.metrics, shutdown);
        context.tasks.spawn_draining(Phase::Intake, "http", Arc::new(server), Server::run);
        Ok(Self { address, supervisor, stream, drain: config.settings.lifecycle.drain })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until the shutdown token is cancelled, then stops in the reverse order.
    pub async fn run(self) -> Result<(), Aborted> {
        let ended = self.supervisor.run(self.drain).await;
        self.stream.close().await;
        ended
    }
}
