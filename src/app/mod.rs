//! The composition root: the only place that picks a back end and wires the planes together.

mod backend;
mod planes;

use std::{
    collections::HashMap,
    io,
    net::{SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use tokio_util::sync::CancellationToken;

use crate::{
    broadcast::handlers::Handler,
    config::Config,
    health::Health,
    metrics::Metrics,
    outage::OpenError,
    supervisor::{Aborted, Supervisor},
};
pub use backend::{
    Backend, Purpose, amqp_addresses, open_broker, open_store, owner, release_vhost, topology,
};

/// How long the store, and then the broker, are given to close.
const CLOSE_PATIENCE: Duration = Duration::from_millis(400);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error("cannot listen on {0}: {1}. Set HOST or PORT")]
    Listen(String, io::Error),
}

/// Handlers that take the place of the configured ones, by subscriber.
pub type Handlers = HashMap<String, Arc<dyn Handler>>;

/// A node that is serving.
pub struct App {
    address: SocketAddr,
    supervisor: Supervisor,
    backend: Backend,
    drain: Duration,
}

impl App {
    /// Starts the store, the broker, the relay, the consumers and HTTP, in that order.
    pub async fn start(
        config: &Config,
        handlers: Handlers,
        shutdown: CancellationToken,
    ) -> Result<Self, StartError> {
        let backend = Backend::open(config).await?;
        let http = &config.settings.http;
        let cannot_listen =
            |error| StartError::Listen(format!("{}:{}", http.host, http.port), error);
        let listener = TcpListener::bind((http.host.as_str(), http.port)).map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;

        let metrics = Arc::new(Metrics::default());
        let (counter, health) = (metrics.clone(), Arc::new(Health::default()));
        let mut supervisor = Supervisor::new(shutdown.clone(), health.clone(), move |task| {
            _ = counter.restarts(task).inc()
        });
        let planes = planes::Planes {
            config,
            backend: &backend,
            metrics: metrics.clone(),
            health,
            responses: Arc::default(),
            supervisor: &mut supervisor,
        };
        planes.spawn(handlers, listener, shutdown)?;
        supervisor.tasks().for_each(|task| drop(metrics.restarts(task)));
        Ok(Self { address, supervisor, backend, drain: config.settings.lifecycle.drain })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until the shutdown token is cancelled, then stops in the reverse order.
    pub async fn run(self) -> Result<(), Aborted> {
        let ended = self.supervisor.run(self.drain).await;
        let _ = tokio::time::timeout(CLOSE_PATIENCE, self.backend.store.close()).await;
        let _ = tokio::time::timeout(CLOSE_PATIENCE, self.backend.broker.close()).await;
        ended
    }
}
