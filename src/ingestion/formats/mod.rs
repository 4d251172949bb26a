//! What senders send, each mapped onto the one event.

mod cloudevents;
mod log_record;
mod logs;
mod otlp;

use super::{Format, Intake, Stop, body};
use crate::{
    event::json::JsonRef,
    http::{Problem, Request},
};
pub(super) use cloudevents::handshake;
pub(super) use log_record::{Reading, Unread};
pub use logs::{Logs, Named};
pub(super) use otlp::Otlp;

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
        Ok(if body::media_type(&request.http).starts_with("application/cloudevents") {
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
            Self::Native => intake.each_value(body, offer_event),
            Self::Structured => intake.each_value(body, cloudevents::offer),
            Self::Binary(binary) => binary.read(body, intake),
        }
    }
}

/// Many senders of CloudEvents cannot set their Content-Type.
pub(super) fn offer_event(intake: &mut Intake<'_>, sent: JsonRef<'_>) -> Result<(), Stop> {
    let is_cloudevent = sent.get().contains("\"specversion\"")
        && matches!(sent.pick(["specversion", "payload"]), [Some(_), None]);
    if is_cloudevent { cloudevents::offer(intake, sent) } else { intake.offer(sent) }
}
