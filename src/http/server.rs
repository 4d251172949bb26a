//! Serves the routes, and drains them when the node stops.

use std::{io, net::TcpListener, num::NonZero, pin::pin, rc::Rc, sync::Arc, time::Duration};

use actix_cors::Cors;
use actix_web::{
    App, HttpRequest, HttpServer,
    dev::{ServiceFactory, ServiceRequest, ServiceResponse},
    http::header,
    middleware::{Condition, from_fn},
    web::{self, Data, PathConfig},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use utoipa_actix_web::AppExt;

use super::{
    Answer, ErrorWriter, Problem, ResponseBudget, Routes, Shutdown,
    access::AccessRules,
    connections::Connections,
    middleware,
    openapi::{self, Description},
    streams::{StreamData, StreamDirectory},
};
use crate::{
    config::Config,
    features::keys::Keyring,
    runtime::{metrics::Metrics, outage::TaskError},
};

/// Longer than proxies keep an idle connection, which is 900 s for Cloudflare. If we closed it first,
/// a request that was on its way just then would fail.
const KEEP_ALIVE: Duration = Duration::from_secs(920);

/// What the server serves.
pub struct Api {
    /// Each worker thread calls it once. The router tries the routes in the order given.
    pub add_routes: Box<dyn Fn(&mut Routes<'_>) + Send + Sync>,
    pub write_error: ErrorWriter,
    pub keyring: Arc<Keyring>,
    pub streams: Arc<dyn StreamDirectory>,
}

pub struct Server {
    listener: TcpListener,
    api: Api,
    rules: Data<AccessRules>,
    connections: Arc<Connections>,
    responses: Data<ResponseBudget>,
    shutdown: Data<Shutdown>,
    /// The requests' share of the drain deadline. The consumers need the rest.
    drain: Duration,
}

impl Server {
    pub fn new(
        listener: TcpListener,
        config: &Config,
        api: Api,
        responses: Arc<ResponseBudget>,
        metrics: &Metrics,
        stopping: CancellationToken,
    ) -> Self {
        let allowed_origins = config.settings.http.allowed_origins.clone();
        Self {
            listener,
            rules: Data::new(AccessRules { keyring: api.keyring.clone(), allowed_origins }),
            api,
            connections: Arc::new(Connections::new(metrics.connections_refused.clone())),
            responses: responses.into(),
            shutdown: Data::new(Shutdown { stopping, in_flight: TaskTracker::new() }),
            drain: config.settings.lifecycle.drain / 2,
        }
    }

    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> Result<(), TaskError> {
        self.serve(stop).await.map_err(|error| TaskError::Blocked(format!("cannot serve: {error}")))
    }

    async fn serve(self: Arc<Self>, stop: CancellationToken) -> io::Result<()> {
        let (this, connections) = (self.clone(), self.connections.clone());
        let workers = std::thread::available_parallelism().map_or(2, NonZero::get);
        let server = HttpServer::new(move || this.app())
            .workers(workers)
            .max_connections(connections.max_accepted().div_ceil(workers))
            .on_connect(move |stream, extensions| connections.admit(stream, extensions))
            .disable_signals()
            .tcp_nodelay(true)
            .keep_alive(KEEP_ALIVE)
            .shutdown_timeout(1)
            .listen(self.listener.try_clone()?)?
            .run();

        let (handle, mut server) = (server.handle(), pin!(server));
        // The port stays open while draining, so that senders are told to retry and `/readyz` says
        // why.
        let drained = async {
            stop.cancelled().await;
            self.shutdown.in_flight.close();
            let _ = tokio::time::timeout(self.drain, self.shutdown.in_flight.wait()).await;
        };
        tokio::select! {
            ended = &mut server => return ended,
            () = drained => {}
        }
        tokio::join!(server, handle.stop(true)).0
    }

    fn app(
        &self,
    ) -> App<
        impl ServiceFactory<
            ServiceRequest,
            Config = (),
            Response = ServiceResponse,
            Error = actix_web::Error,
            InitError = (),
        > + use<>,
    > {
        let routes = App::new().into_utoipa_app().configure(&self.api.add_routes);
        let (app, described) = routes.service(openapi::get_openapi).split_for_parts();
        let wrong_id =
            |_, _: &_| Problem::not_found("there is no such id: it is not a UUID").into();
        let description = Data::new(Description::new(described));
        let inner = Rc::new(middleware::Context {
            streams: StreamData::new(self.api.streams.clone()),
            rules: self.rules.clone(),
            shutdown: self.shutdown.clone(),
            responses: self.responses.clone(),
            description: description.clone(),
            write_error: self.api.write_error,
        });
        let outer = inner.clone();
        app.default_service(web::to(no_route))
            .app_data(description)
            .app_data(self.rules.clone())
            .app_data(Data::from(self.api.keyring.clone()))
            .app_data(Data::from(self.api.streams.clone()))
            .app_data(self.responses.clone())
            .app_data(self.shutdown.clone())
            .app_data(PathConfig::default().error_handler(wrong_id))
            .wrap(from_fn(move |request, next| middleware::inner(inner.clone(), request, next)))
            .wrap(Condition::new(!self.rules.allowed_origins.is_empty(), self.cors()))
            .wrap(from_fn(move |request, next| middleware::outer(outer.clone(), request, next)))
    }

    fn cors(&self) -> Cors {
        let origins = self.rules.allowed_origins.iter();
        origins
            .fold(Cors::default(), |cors, origin| cors.allowed_origin(origin))
            .allow_any_method()
            .allow_any_header()
            // `sendBeacon` always requires this. It is safe, since we ignore cookies.
            .supports_credentials()
            .expose_headers([header::ETAG, header::RETRY_AFTER])
            .max_age(3600)
    }
}

async fn no_route(request: HttpRequest, description: Data<Description>) -> Answer {
    Err(match description.methods(&request).as_slice() {
        [] => Problem::not_found("there is no such route"),
        methods => Problem::method_not_allowed(methods),
    })
}
