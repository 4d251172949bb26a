//! A route is data: who may call it, what it takes and what it answers. The server enforces the
//! first two, and `/openapi.json` is made from all three.

use std::sync::Arc;

use actix_web::{
    HttpRequest, HttpResponse,
    http::{Method, header::AsHeaderName},
    web,
};
use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use utoipa::{
    ToSchema,
    openapi::{RefOr, Schema},
};

use super::{Answer, Param, Problem, Query};
use crate::config::Scope;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    /// Needs no key, and is still answered while the node drains.
    Public,
    Needs(Scope),
}

pub struct Request {
    pub http: HttpRequest,
    pub body: web::Payload,
    pub query: Query,
    /// Cancelled when the node begins to stop.
    pub stopping: CancellationToken,
    /// For work that outlives the response, and that the node should wait for when it stops.
    pub in_flight: TaskTracker,
}

impl Request {
    pub fn header(&self, name: impl AsHeaderName) -> Option<&str> {
        std::str::from_utf8(self.http.headers().get(name)?.as_bytes()).ok()
    }

    /// The path's segment at `index`, decoded. The router's own decoding would turn different
    /// bytes into the same text.
    pub fn segment(&self, index: usize) -> Result<String, Problem> {
        let raw = self.http.uri().path().split('/').nth(index + 1).unwrap_or_default();
        let decoded = percent_encoding::percent_decode_str(raw).decode_utf8();
        decoded.map(Into::into).map_err(|_| Problem::bad_request("the path is not valid UTF-8"))
    }
}

type Handler = dyn Fn(Request) -> LocalBoxFuture<'static, Answer> + Send + Sync;

/// Adds a type's schema, and those that it refers to, and returns its name.
pub(super) type Describe = fn(&mut Vec<(String, RefOr<Schema>)>) -> String;

pub(super) fn describe<T: ToSchema>(schemas: &mut Vec<(String, RefOr<Schema>)>) -> String {
    T::schemas(schemas);
    schemas.push((T::name().into(), T::schema()));
    T::name().into()
}

type WriteRefusal = fn(&HttpRequest, Problem) -> HttpResponse;

pub struct Route {
    pub(super) method: Method,
    pub(super) path: &'static str,
    pub(super) access: Access,
    pub(super) summary: &'static str,
    pub(super) params: Vec<Param>,
    pub(super) accepts: &'static [&'static str],
    pub(super) answers: Vec<(u16, Content)>,
    pub(super) is_paged: bool,
    pub(super) handler: Box<Handler>,
    pub(super) refusal: Option<WriteRefusal>,
}

pub(super) enum Content {
    Json(Describe),
    Other(&'static [&'static str]),
}

impl Route {
    pub fn new<S, F>(
        (method, path): (Method, &'static str),
        access: Access,
        state: &Arc<S>,
        handler: fn(Arc<S>, Request) -> F,
    ) -> Self
    where
        S: Send + Sync + 'static,
        F: Future<Output = Answer> + 'static,
    {
        let state = state.clone();
        Self {
            method,
            path,
            access,
            summary: "",
            params: Vec::new(),
            accepts: &[],
            answers: Vec::new(),
            is_paged: false,
            refusal: None,
            handler: Box::new(move |request| handler(state.clone(), request).boxed_local()),
        }
    }

    pub fn summary(self, summary: &'static str) -> Self {
        Self { summary, ..self }
    }

    /// It reads megabytes from the store, and so waits its turn.
    pub fn paged(self) -> Self {
        Self { is_paged: true, ..self }
    }

    /// Writes every error at this route's path, whichever rule finds it.
    pub fn refuses_with(self, refusal: WriteRefusal) -> Self {
        Self { refusal: Some(refusal), ..self }
    }

    pub fn params(mut self, params: &[Param]) -> Self {
        self.params.extend(params);
        self
    }

    pub fn accepts(self, media_types: &'static [&'static str]) -> Self {
        Self { accepts: media_types, ..self }
    }

    pub fn answers<T: ToSchema>(mut self, status: u16) -> Self {
        self.answers.push((status, Content::Json(describe::<T>)));
        self
    }

    /// An answer that is not JSON of ours, or that has no body.
    pub fn answers_with(mut self, status: u16, media_types: &'static [&'static str]) -> Self {
        self.answers.push((status, Content::Other(media_types)));
        self
    }
}
