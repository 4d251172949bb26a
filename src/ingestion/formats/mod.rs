//! The input formats, each mapped onto the common event format.

mod cloudevents;
mod log_record;
mod logs;
mod otlp;

use std::future::{Ready, ready};

use actix_web::{FromRequest, HttpRequest, dev::Payload};

use super::{Format, Intake, Stop};
use crate::{
    event::json::JsonRef,
    http::{Problem, media_type},
};
pub(super) use cloudevents::handshake;
pub use logs::{Logs, MemberOverrides};
pub(super) use otlp::Otlp;

/// The formats of `POST /events`.
pub(super) enum Events {
    /// The default for any other Content-Type, since curl and many shippers send a wrong one.
    Native,
    /// One CloudEvent in JSON, or a batch of them.
    Structured,
    Binary(cloudevents::Binary),
}

impl FromRequest for Events {
    type Error = Problem;
    type Future = Ready<Result<Self, Problem>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(if media_type(request).starts_with("application/cloudevents") {
            Ok(Self::Structured)
        } else if request.headers().contains_key("ce-specversion") {
            cloudevents::Binary::of(request).map(Self::Binary)
        } else {
            Ok(Self::Native)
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

/// Also detects a CloudEvent by its members, because many senders cannot set their Content-Type.
pub(super) fn offer_event(intake: &mut Intake<'_>, sent: JsonRef<'_>) -> Result<(), Stop> {
    let is_cloudevent = sent.get().contains("\"specversion\"")
        && matches!(sent.pick(["specversion", "payload"]), [Some(_), None]);
    if is_cloudevent { cloudevents::offer(intake, sent) } else { intake.offer(sent) }
}
