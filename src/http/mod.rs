//! The HTTP server, and what all routes share: access rules, query parsing and problem responses.

mod access;
mod connections;
mod openapi;
mod problem;
mod query;
pub mod records;
mod response_budget;
mod route;
mod server;

use actix_web::{HttpResponse, http::StatusCode};

pub use access::WEBSOCKET_PROTOCOL;
pub use connections::raise_file_limit;
pub use problem::Problem;
pub use query::{Param, Query};
pub use response_budget::{CHUNK_BYTES, Held, ResponseBudget};
pub use route::{Access, Request, Route};
pub use server::Server;

pub type Answer = Result<HttpResponse, Problem>;

pub fn json(status: StatusCode, body: &impl serde::Serialize) -> HttpResponse {
    HttpResponse::build(status).json(body)
}

pub fn ok(body: &impl serde::Serialize) -> Answer {
    Ok(json(StatusCode::OK, body))
}
