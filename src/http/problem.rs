//! Errors as RFC 9457 problems. A 4xx means that nothing was stored. A 503 means that the outcome
//! is unknown and the request should be retried.

use std::{fmt::Display, time::Duration};

use actix_web::{
    HttpResponse, HttpResponseBuilder, ResponseError,
    http::{Method, StatusCode, header},
};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    broker::{BrokerError, Unconfirmed},
    event::{
        Refusal, Violation, excerpt,
        json::{self, SyntaxError},
    },
    storage::StoreError,
};

#[derive(Clone, Debug, Serialize, ToSchema, thiserror::Error)]
#[error("{detail}")]
pub struct Problem {
    #[serde(rename = "type")]
    kind: &'static str,
    title: &'static str,
    pub status: u16,
    pub detail: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    pub errors: Vec<Violation>,
    /// The `Allow` header of a 405.
    #[serde(skip)]
    allow: Option<Box<str>>,
    /// The `Retry-After` header of a 429.
    #[serde(skip)]
    retry_after_seconds: Option<u32>,
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl Display) -> Self {
        Self {
            kind: "about:blank",
            title: status.canonical_reason().unwrap_or_default(),
            status: status.as_u16(),
            detail: detail.to_string(),
            errors: Vec::new(),
            allow: None,
            retry_after_seconds: None,
        }
    }

    pub fn bad_request(detail: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, detail)
    }

    pub fn unauthorized(detail: impl Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, detail)
    }

    pub fn forbidden(detail: impl Display) -> Self {
        Self::new(StatusCode::FORBIDDEN, detail)
    }

    pub fn not_found(detail: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, detail)
    }

    pub fn method_not_allowed(allowed: &[Method]) -> Self {
        let allow = allowed.iter().map(Method::as_str).collect::<Vec<_>>().join(", ");
        let problem =
            Self::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route takes {allow}"));
        Self { allow: Some(allow.into()), ..problem }
    }

    pub fn too_large(detail: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, detail)
    }

    /// Never a 500, which senders do not retry.
    pub fn unavailable(detail: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, detail)
    }

    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after_seconds: Some(wait.as_secs_f64().ceil() as u32), ..self }
    }

    /// The status, and the headers that go with it.
    pub fn head(&self) -> HttpResponseBuilder {
        let mut head = HttpResponse::build(self.status_code());
        if let Some(allow) = &self.allow {
            head.insert_header((header::ALLOW, &**allow));
        }
        if let Some(seconds) = self.retry_after_seconds {
            head.insert_header((header::RETRY_AFTER, seconds));
        }
        match self.status_code() {
            StatusCode::SERVICE_UNAVAILABLE => head.insert_header((header::RETRY_AFTER, "2")),
            StatusCode::UNAUTHORIZED => head.insert_header((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::REQUEST_TIMEOUT => head.force_close(),
            _ => &mut head,
        };
        head
    }

    /// Drops violations and shortens the detail until the body fits in `max_bytes`.
    pub fn shortened(mut self, max_bytes: usize) -> Self {
        self.errors.truncate(Refusal::MAX_VIOLATIONS);
        self.detail = excerpt(&self.detail, max_bytes / 2).into();
        while json::to_string(&self).len() > max_bytes {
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

impl ResponseError for Problem {
    fn status_code(&self) -> StatusCode {
        StatusCode::from_u16(self.status).unwrap_or(StatusCode::SERVICE_UNAVAILABLE)
    }

    fn error_response(&self) -> HttpResponse {
        self.response()
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        let status = if refusal.is_too_large {
            StatusCode::PAYLOAD_TOO_LARGE
        } else {
            StatusCode::UNPROCESSABLE_ENTITY
        };
        let problem = Self::new(status, &refusal);
        Self { errors: refusal.violations, ..problem }
    }
}

impl From<SyntaxError> for Problem {
    fn from(fault: SyntaxError) -> Self {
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
        Self::unavailable(match error {
            BrokerError::NotStored(_) => {
                "the log cannot be written at the moment; repeat the request"
            }
            _ => "the queue takes no messages at the moment; repeat the request",
        })
    }
}

impl From<Unconfirmed> for Problem {
    fn from(unconfirmed: Unconfirmed) -> Self {
        unconfirmed.error.into()
    }
}
