//! What senders send, each mapped onto the one event.

mod cloudevents;
mod log_record;
mod otlp;
mod plain_logs;
pub mod split;

use super::{Format, Intake, Stop, body};
use crate::http::{Problem, Request};
pub(super) use otlp::Otlp;
pub(super) use plain_logs::PlainLogs;

/// The formats of `POST /events`.
pub(super) enum Events {
    /// Whatever the Content-Type, since curl and many shippers name a wrong one.
    Native,
    /// One CloudEvent in JSON, or a batch of them.
    Structured,
    Binary(cloudevents::Binary),
}

impl Events {
    pub fn of(request: &Request) -> Result<Self, Problem> {
        Ok(if body::media_type(request).starts_with("application/cloudevents") {
            Self::Structured
        } else if request.http.headers().contains_key("ce-specversion") {
            Self::Binary(cloudevents::Binary::of(request)?)
        } else {
            Self::Native
        })
    }
}

impl Format for Events {
    fn read(&self, body: &[u8], intake: &mut Intake<'_>) -> Result<(), Stop> {
        match self {
            Self::Native => intake.each_value(&body::text(body)?, Intake::offer),
            Self::Structured => intake.each_value(&body::text(body)?, cloudevents::offer),
            Self::Binary(binary) => binary.read(body, intake),
        }
    }
}
