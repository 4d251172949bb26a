//! A user's webhook receiver.

use std::{collections::HashSet, sync::Arc, time::Duration};

use actix_web::{
    App, HttpRequest, HttpResponse, HttpServer, dev::ServerHandle, http::header::HeaderMap, web,
};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use super::{eventually, process::free_port};

#[derive(Clone, Debug)]
pub struct Call {
    pub path: String,
    pub headers: HeaderMap,
    pub body: String,
    pub json: Value,
    pub at: Instant,
    /// What the receiver answered.
    pub status: u16,
}

impl Call {
    /// The one fact, or those of a batch.
    pub fn facts(&self) -> &[Value] {
        self.json.as_array().map_or(std::slice::from_ref(&self.json), Vec::as_slice)
    }

    pub fn seqs(&self) -> Vec<u64> {
        self.facts().iter().filter_map(|fact| fact["seq"].as_u64()).collect()
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

#[derive(Default)]
pub struct Answer {
    pub status: u16,
    pub header: Option<(&'static str, String)>,
    pub delay: Duration,
    pub body: String,
}

impl From<u16> for Answer {
    fn from(status: u16) -> Self {
        Self { status, ..Self::default() }
    }
}

type Behaviour = Box<dyn FnMut(&Call) -> Answer + Send>;
type Sink = Box<dyn FnMut(&str) + Send>;
/// With the calls so far, and the seqs that were taken. To search the calls for one would hold the
/// receiver up.
type State = Mutex<(Behaviour, Vec<Call>, HashSet<u64>, Option<Sink>)>;

pub struct Receiver {
    pub port: u16,
    state: Arc<State>,
    server: ServerHandle,
}

impl Receiver {
    pub fn start() -> Self {
        Self::start_on(free_port())
    }

    pub fn start_on(port: u16) -> Self {
        let accept: Behaviour = Box::new(|_| 204.into());
        let state = Arc::new(Mutex::new((accept, Vec::new(), HashSet::new(), None)));
        let shared = web::Data::from(state.clone());
        let app = move || {
            App::new()
                .app_data(shared.clone())
                .app_data(web::PayloadConfig::new(4 << 20))
                .default_service(web::to(receive))
        };
        let server = HttpServer::new(app)
            .workers(1)
            .disable_signals()
            .tcp_nodelay(true)
            .bind(("127.0.0.1", port))
            .unwrap()
            .run();
        let handle = server.handle();
        tokio::spawn(server);
        Self { port, state, server: handle }
    }

    /// A `[subscribers.NAME]` table that posts to `/NAME` here.
    pub fn subscriber(port: u16, name: &str, more: &str) -> String {
        format!(
            "[subscribers.{name}]\nhandler = 'webhook'\nurl = 'http://127.0.0.1:{port}/{name}'\nbindings = ['#']\n{more}\n"
        )
    }

    pub fn url(&self, name: &str) -> String {
        format!("http://127.0.0.1:{}/{name}", self.port)
    }

    pub fn answer<A: Into<Answer>>(&self, mut behaviour: impl FnMut(&Call) -> A + Send + 'static) {
        self.state.lock().0 = Box::new(move |call| behaviour(call).into());
    }

    /// For more calls than could be kept. Each is answered 204.
    pub fn only_pass_bodies_to(&self, sink: impl FnMut(&str) + Send + 'static) {
        self.state.lock().3 = Some(Box::new(sink));
    }

    pub fn calls(&self, name: &str) -> Vec<Call> {
        self.state.lock().1.iter().filter(|call| call.path[1..] == *name).cloned().collect()
    }

    pub async fn wait_for_calls(&self, name: &str, count: usize) -> Vec<Call> {
        let what = format!("{count} calls to {name}");
        eventually(&what, async || Some(self.calls(name)).filter(|calls| calls.len() >= count))
            .await
    }

    /// The seqs of the facts that were answered with 2xx, once there are `count` of them.
    pub async fn wait_for_taken(&self, name: &str, count: usize) -> Value {
        let what = format!("{name} to take {count} facts");
        eventually(&what, async || Some(self.taken(name)).filter(|taken| taken.len() >= count))
            .await
            .into()
    }

    pub fn has_taken(&self, seq: u64) -> bool {
        self.state.lock().2.contains(&seq)
    }

    pub fn taken(&self, name: &str) -> Vec<u64> {
        let state = self.state.lock();
        let taken = state.1.iter().filter(|call| call.path[1..] == *name && call.status < 300);
        taken.flat_map(Call::seqs).collect()
    }
}

async fn receive(state: web::Data<State>, request: HttpRequest, body: String) -> HttpResponse {
    if let Some(sink) = &mut state.lock().3 {
        sink(&body);
        return HttpResponse::NoContent().finish();
    }
    let (path, headers) = (request.path().to_owned(), request.headers().clone());
    let json = serde_json::from_str(&body).unwrap_or_default();
    let call = Call { path, headers, body, json, at: Instant::now(), status: 0 };
    let answer = (state.lock().0)(&call);
    let taken = if answer.status < 300 { call.seqs() } else { Vec::new() };
    state.lock().1.push(Call { status: answer.status, ..call });
    state.lock().2.extend(taken);
    if !answer.delay.is_zero() {
        tokio::time::sleep(answer.delay).await;
    }
    let mut response = HttpResponse::build(answer.status.try_into().unwrap());
    answer.header.map(|header| response.insert_header(header));
    response.body(answer.body)
}

impl Drop for Receiver {
    fn drop(&mut self) {
        drop(self.server.stop(false));
    }
}
