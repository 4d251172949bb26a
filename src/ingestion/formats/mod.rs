//! The input formats, each mapped onto the common event format.

mod cloudevents;
mod log_record;
mod logs;
mod otlp;

use std::future::{Ready, ready};

use actix_web::{FromRequest, HttpRequest, dev::Payload};

use super::{Format, Intake, Stop};
use crate::{
    event::{
        Sender, id,
        json::{Compact, JsonRef, ObjectWriter},
    },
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
    if is_cloudevent {
        return cloudevents::offer(intake, sent);
    }
    match with_claimed_id(sent, intake.sender()) {
        Some(rewritten) => intake.offer(rewritten.view()),
        None => intake.offer(sent),
    }
}

/// A restricted key must not choose its UUIDs, since it could choose those of other senders. So even
/// a UUID is only an id within its source, and is kept as the attribute `id`. An event that was read
/// back from the log has been through this, and stays as it is.
fn with_claimed_id(sent: JsonRef<'_>, sender: &Sender) -> Option<Compact<'static>> {
    sender.filter.as_ref()?;
    let [given, source, attributes] = sent.pick(["id", "source", "attributes"]);
    let (own_id, kept) =
        (id::text(given?)?, attributes.and_then(|attributes| attributes.pick(["id"])[0]));
    let source = source.and_then(JsonRef::as_str).unwrap_or(sender.default_source().into());
    let claim = |id: &str| sender.claim(&source, id::within_source(&source, id)).to_string();
    if kept.and_then(id::text).is_some_and(|kept| claim(&kept) == own_id) {
        return None;
    }

    let mut event = ObjectWriter::new();
    event.text("id", &claim(&own_id));
    if kept.is_none() {
        let mut attribute = ObjectWriter::new();
        attribute.text("id", &own_id);
        event.json("attributes", attribute.finish().view());
    }
    for (name, value) in sent.members().filter(|(name, _)| name.decode() != "id") {
        event.copy(name, value);
    }
    Some(event.finish())
}
