//! What a handler returns.

use actix_web::{HttpResponse, http::StatusCode};

use super::Problem;

pub type Answer = Result<HttpResponse, Problem>;

pub fn json(status: StatusCode, body: &impl serde::Serialize) -> HttpResponse {
    HttpResponse::build(status).json(body)
}

pub fn ok(body: &impl serde::Serialize) -> Answer {
    Ok(json(StatusCode::OK, body))
}
