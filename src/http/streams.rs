//! Sends each request to its stream. `/streams/NAME/events` is routed as `/events`, with the data of
//! that stream, so a route is written once and cannot reach another stream's log.

use std::{
    cell::RefCell,
    collections::HashMap,
    convert::Infallible,
    future::{Ready, ready},
    rc::Rc,
    sync::Arc,
};

use actix_web::{
    FromRequest, HttpMessage, HttpRequest,
    dev::{Extensions, Payload, ServiceRequest},
    http::Uri,
};

use super::Problem;
use crate::config::MAIN_STREAM;

/// The first segments of the routes that a node has only once.
const NODE_ROUTES: [&str; 6] = ["", "assets", "healthz", "keys", "openapi.json", "streams"];

pub trait StreamDirectory: Send + Sync {
    fn has(&self, name: &str) -> bool;

    /// What the routes of this stream are given.
    fn data_of(&self, name: &str) -> Result<Extensions, Problem>;

    fn stream_of_inbound(&self, name: &str) -> Option<&str>;
}

/// One worker thread's copies of the streams' data.
pub(super) struct StreamData {
    directory: Arc<dyn StreamDirectory>,
    by_name: RefCell<HashMap<String, Rc<Extensions>>>,
}

impl StreamData {
    pub fn new(directory: Arc<dyn StreamDirectory>) -> Self {
        Self { directory, by_name: RefCell::default() }
    }

    /// Gives the request the data of its stream, or the reason that there is none.
    pub fn choose_for(&self, request: &mut ServiceRequest) {
        let named = strip_prefix(request);
        let of_inbound =
            || self.directory.stream_of_inbound(request.path().strip_prefix("/inbound/")?);
        match self.of(named.as_deref().or_else(of_inbound).unwrap_or(MAIN_STREAM)) {
            Ok(data) => request.add_data_container(data),
            Err(problem) => _ = request.extensions_mut().insert(NoStream(problem)),
        }
        if named.is_some() {
            request.extensions_mut().insert(NamedStream(named));
        }
    }

    fn of(&self, name: &str) -> Result<Rc<Extensions>, Problem> {
        if let Some(data) = self.by_name.borrow().get(name) {
            return Ok(data.clone());
        }
        let data = Rc::new(self.directory.data_of(name)?);
        self.by_name.borrow_mut().insert(name.into(), data.clone());
        Ok(data)
    }
}

/// The stream in a request's path, if it has one.
#[derive(Clone, Default)]
pub struct NamedStream(pub Option<String>);

impl NamedStream {
    pub(super) fn of(request: &HttpRequest) -> Self {
        request.extensions().get().cloned().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.0.as_deref().unwrap_or(MAIN_STREAM)
    }
}

impl FromRequest for NamedStream {
    type Error = Infallible;
    type Future = Ready<Result<Self, Infallible>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(Ok(Self::of(request)))
    }
}

/// Why the request's stream cannot be served. It is answered further in, as other problems are.
pub(super) struct NoStream(pub Problem);

/// Takes `/streams/NAME` off the request's path, and returns the name.
fn strip_prefix(request: &mut ServiceRequest) -> Option<String> {
    let (name, route) = request.path().strip_prefix("/streams/")?.split_once('/')?;
    if NODE_ROUTES.contains(&route.split('/').next()?) {
        return None;
    }
    let (name, uri) =
        (name.to_owned(), format!("/{route}?{}", request.query_string()).parse::<Uri>().ok()?);
    request.match_info_mut().get_mut().update(&uri);
    request.head_mut().uri = uri;
    Some(name)
}
