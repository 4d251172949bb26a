//! The HTTP server, and what all routes share: extractors, memory budgets and problem responses.
//!
//! Each feature has its own routes. A handler's arguments are its inputs, and its [`Caller`]
//! argument declares the scope that it needs. Its `utoipa` attribute describes it in
//! `/openapi.json`.

mod access;
mod answer;
mod caller;
mod client;
mod connections;
mod credentials;
mod departure;
mod headers;
mod json_body;
mod middleware;
mod openapi;
mod paging;
mod problem;
mod query;
mod request_budget;
mod response_budget;
mod server;
mod shutdown;
mod starting;
mod streams;
pub mod upload;
mod write_gate;

pub use answer::{Answer, json, ok};
pub use caller::{Caller, scope};
pub use client::{build_client, build_clients};
pub use connections::raise_file_limit;
pub use credentials::WEBSOCKET_PROTOCOL;
pub use departure::Departure;
pub use headers::{TraceContext, header_text, last_segment, media_type};
pub use json_body::JsonBody;
pub use middleware::ErrorWriter;
pub use paging::{PageSize, SeqBounds, TextCursor};
pub use problem::Problem;
pub use query::Query;
pub use request_budget::{MemoryPermit, RequestBudget};
pub use response_budget::{CHUNK_BYTES, Held, PagePermit, ResponseBudget};
pub use server::{Api, Server};
pub use shutdown::Shutdown;
pub use starting::answer_during;
pub use streams::{NamedStream, StreamDirectory};
/// A route that is registered here is also described in `/openapi.json`.
pub use utoipa_actix_web::service_config::ServiceConfig as Routes;
pub use write_gate::{WriteGate, WriteKind};
