//! Serves the routes, and drains them when the node stops.

use std::{io, net::TcpListener, num::NonZero, pin::pin, sync::Arc, time::Duration};

use actix_cors::Cors;
use actix_web::{
    App, HttpRequest, HttpResponse, HttpServer, Resource,
    dev::Service,
    http::{Method, StatusCode, header},
    middleware::Condition,
    web,
};
use futures_util::{TryFutureExt, future};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Access, Answer, Problem, Query, Request, ResponseBudget, Route, access::Gate,
    connections::Connections, openapi,
};
use crate::{config::Config, metrics::Metrics, outage::TaskError};

pub struct Server {
    listener: TcpListener,
    gate: Gate,
    routes: Vec<Route>,
    connections: Arc<Connections>,
    responses: Arc<ResponseBudget>,
    stopping: CancellationToken,
    in_flight: TaskTracker,
    /// The requests' share of the drain deadline. The consumers need the rest.
    drain: Duration,
}

impl Server {
    pub fn new(
        listener: TcpListener,
        config: &Config,
        mut routes: Vec<Route>,
        responses: Arc<ResponseBudget>,
        metrics: &Metrics,
        stopping: CancellationToken,
    ) -> Self {
        routes.push(openapi::route(&routes));
        Self {
            listener,
            gate: Gate::new(&config.keys, config.settings.http.allowed_origins.clone()),
            routes,
            connections: Arc::new(Connections::new(metrics.connections_refused.clone())),
            responses,
            stopping,
            in_flight: TaskTracker::new(),
            drain: config.settings.lifecycle.drain / 2,
        }
    }

    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> Result<(), TaskError> {
        self.serve(stop).await.map_err(|error| TaskError::Blocked(format!("cannot serve: {error}")))
    }

    async fn serve(self: Arc<Self>, stop: CancellationToken) -> io::Result<()> {
        let (this, connections) = (self.clone(), self.connections.clone());
        let workers = std::thread::available_parallelism().map_or(2, NonZero::get);
        let server = HttpServer::new(move || {
            let gatekeeper = this.clone();
            App::new()
                .configure(|app| this.resources().into_iter().for_each(|r| _ = app.service(r)))
                .default_service(web::to(async || {
                    Problem::not_found("there is no such route").response()
                }))
                .wrap(Condition::new(!this.gate.allowed_origins.is_empty(), this.cors()))
                .wrap_fn(move |request, next| match gatekeeper.gate.check_site(request.head()) {
                    Ok(()) => {
                        future::Either::Left(next.call(request).map_ok(|r| r.map_into_boxed_body()))
                    }
                    Err(problem) => {
                        let refusal = gatekeeper.refuse(request.request(), problem);
                        future::Either::Right(future::ok(request.into_response(refusal)))
                    }
                })
        })
        .workers(workers)
        .max_connections(connections.accepted_at_once().div_ceil(workers))
        .on_connect(move |stream, kept| connections.admit(stream, kept))
        .disable_signals()
        .tcp_nodelay(true)
        // Longer than proxies and clients keep an idle connection, so that they close it first.
        .keep_alive(Duration::from_secs(120))
        .shutdown_timeout(1)
        .listen(self.listener.try_clone()?)?
        .run();

        let (handle, mut server) = (server.handle(), pin!(server));
        // The port stays open meanwhile, so that senders are told to come back and `/readyz` why.
        let drained = async {
            stop.cancelled().await;
            self.in_flight.close();
            let _ = tokio::time::timeout(self.drain, self.in_flight.wait()).await;
        };
        tokio::select! {
            ended = &mut server => return ended,
            () = drained => {}
        }
        tokio::join!(server, handle.stop(true)).0
    }

    fn cors(&self) -> Cors {
        let origins = self.gate.allowed_origins.iter();
        origins
            .fold(Cors::default(), |cors, origin| cors.allowed_origin(origin))
            .allow_any_method()
            .allow_any_header()
            // `sendBeacon` always asks for this. No cookie means anything to us.
            .supports_credentials()
            .expose_headers([header::ETAG, header::RETRY_AFTER])
            .max_age(3600)
    }

    fn resources(self: &Arc<Self>) -> Vec<Resource> {
        let mut paths: Vec<_> = self.routes.iter().map(|route| route.path).collect();
        // The router tries them in the order given, which puts the busiest first.
        let mut seen = std::collections::HashSet::new();
        paths.retain(|path| seen.insert(*path));
        let resource = |path: &'static str| {
            let this = self.clone();
            web::resource(path).to(move |http: HttpRequest, body: web::Payload| {
                let this = this.clone();
                async move {
                    let answer = this.answer(path, &http, body).await;
                    answer.unwrap_or_else(|problem| this.refuse(&http, problem))
                }
            })
        };
        paths.into_iter().map(resource).collect()
    }

    fn refuse(&self, http: &HttpRequest, problem: Problem) -> HttpResponse {
        let mut at_path = self.routes.iter().filter(|route| route.path == http.path());
        match at_path.find_map(|route| route.refusal) {
            Some(refusal) => refusal(http, problem),
            None => problem.response(),
        }
    }

    async fn answer(&self, path: &str, http: &HttpRequest, body: web::Payload) -> Answer {
        let at_path = self.routes.iter().filter(|route| route.path == path);
        let method = if http.method() == Method::HEAD { &Method::GET } else { http.method() };
        let Some(route) = at_path.clone().find(|route| route.method == method) else {
            return Ok(self.not_allowed(http, at_path.map(|route| route.method.as_str()).collect()));
        };
        let _in_flight = self.in_flight.token();
        let query = match route.access {
            // A probe or a page may carry a query that is not for us.
            Access::Public => "",
            Access::Needs(_) if self.stopping.is_cancelled() => {
                let mut refusal = self.refuse(http, Problem::unavailable("this node is stopping"));
                refusal.head_mut().set_connection_type(actix_web::http::ConnectionType::Close);
                return Ok(refusal);
            }
            Access::Needs(scope) => {
                self.gate.check_key(http.head(), scope)?;
                http.query_string()
            }
        };
        let query = Query::parse(query, &route.params)?;
        let (stopping, in_flight) = (self.stopping.clone(), self.in_flight.clone());
        let _turn = if route.is_paged { Some(self.responses.page_turn().await?) } else { None };
        let request = Request { http: http.clone(), body, query, stopping, in_flight };
        let answer = (route.handler)(request).await;
        self.responses.meter(answer.unwrap_or_else(|problem| self.refuse(http, problem))).await
    }

    fn not_allowed(&self, http: &HttpRequest, methods: Vec<&str>) -> HttpResponse {
        let methods = methods.join(", ");
        let problem =
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route takes {methods}"));
        let mut response = self.refuse(http, problem);
        if let Ok(methods) = methods.try_into() {
            response.headers_mut().insert(header::ALLOW, methods);
        }
        response
    }
}
