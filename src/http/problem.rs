//! Errors as RFC 9457 problems. A 4xx means that nothing was kept; a 503, that the outcome is
//! unknown and the request should be repeated.

use std::fmt::Display;

use actix_web::{
    HttpResponse, HttpResponseBuilder,
    http::{StatusCode, header},
};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    broker::{BrokerError, Unconfirmed},
    event::{
        Refusal, Violation, excerpt,
        json::{self, Syntax},
    },
    storage::StoreError,
};

#[derive(Debug, Serialize, ToSchema)]
pub struct Problem {
    #[serde(rename = "type")]
    kind: &'static str,
    title: &'static str,
    pub status: u16,
    pub detail: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    pub errors: Vec<Violation>,
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl Display) -> Self {
        Self {
            kind: "about:blank",
            title: status.canonical_reason().unwrap_or_default(),
            status: status.as_u16(),
            detail: detail.to_string(),
            errors: Vec::new(),
        }
    }

    pub fn bad_request(detail: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, detail)
    }

    pub fn not_found(detail: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, detail)
    }

    pub fn too_large(detail: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, detail)
    }

    /// Never a 500, which senders do not retry.
    pub fn unavailable(detail: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, detail)
    }

    /// The status, and the headers that go with it.
    pub fn head(&self) -> HttpResponseBuilder {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::SERVICE_UNAVAILABLE);
        let mut head = HttpResponse::build(status);
        match status {
            StatusCode::SERVICE_UNAVAILABLE => head.insert_header((header::RETRY_AFTER, "2")),
            StatusCode::UNAUTHORIZED => head.insert_header((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::REQUEST_TIMEOUT => head.force_close(),
            _ => &mut head,
        };
        head
    }

    /// Leaves out what it takes for the body to fit in `most` bytes.
    pub fn shortened(mut self, most: usize) -> Self {
        self.errors.truncate(Refusal::MOST_VIOLATIONS);
        self.detail = excerpt(&self.detail, most / 2).into();
        while json::to_string(&self).len() > most {
            if self.errors.pop().is_none() {
                self.detail = excerpt(&self.detail, self.detail.len() / 2).into();
            }
        }
        self
    }

    pub fn response(&self) -> HttpResponse {
        self.head().content_type("application/problem+json").json(self)
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal.past_limit {
            true => StatusCode::PAYLOAD_TOO_LARGE,
            false => StatusCode::UNPROCESSABLE_ENTITY,
        };
        let problem = Self::new(status, &refusal);
        Self { errors: refusal.violations, ..problem }
    }
}

impl From<Syntax> for Problem {
    fn from(fault: Syntax) -> Self {
        Self::bad_request(format!("the body cannot be read: {fault}"))
    }
}

// The causes name hosts and paths, which are for the operator's log, not for every sender.

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        if let StoreError::Damaged(cause) = error {
            tracing::error!(cause, "a request met damaged data");
            let detail = "what this needs is damaged in the store, and repeating it will not help";
            return Self::new(StatusCode::INTERNAL_SERVER_ERROR, detail);
        }
        tracing::debug!(cause = error.to_string(), "a request found the store away");
        Self::unavailable("the store is unavailable; repeat the request")
    }
}

impl From<BrokerError> for Problem {
    fn from(error: BrokerError) -> Self {
        tracing::debug!(cause = error.to_string(), "a request found the broker away");
        Self::unavailable("the queue takes no messages at the moment; repeat the request")
    }
}

impl From<Unconfirmed> for Problem {
    fn from(unconfirmed: Unconfirmed) -> Self {
        unconfirmed.error.into()
    }
}
