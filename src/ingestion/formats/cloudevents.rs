//! CloudEvents 1.0. A binary-mode event is first converted to structured mode, so that both share
//! one mapping.

use std::borrow::Cow;

use actix_web::{HttpRequest, HttpResponse, http::header};
use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::percent_decode;
use uuid::Uuid;

use super::{Intake, Stop};
use crate::{
    event::{
        Refusal, Sender, Violation, id,
        json::{self, JsonRef, ObjectWriter},
    },
    http::{Problem, header_text, media_type, upload},
};

/// These become members of the event. The rest, `id` among them, become its attributes.
const MAPPED: [&str; 5] = ["source", "type", "time", "data", "data_base64"];

pub(super) fn offer(intake: &mut Intake<'_>, sent: JsonRef<'_>) -> Result<(), Stop> {
    let id = match identity(sent, intake.sender()) {
        Ok(id) => id,
        Err(refusal) => return intake.reject(sent.get().as_bytes(), refusal),
    };
    let [source, type_name, time, data, bytes] = sent.pick(MAPPED);
    let mut event = ObjectWriter::new();
    event.text("id", &id.to_string());
    for (name, value) in [("timestamp", time), ("source", source), ("type", type_name)] {
        event.json(name, value.unwrap_or(JsonRef::NULL));
    }
    let mut wrapper = ObjectWriter::new();
    for (name, value) in [("data", data), ("data_base64", bytes)] {
        value.map(|value| wrapper.json(name, value));
    }
    let (wrapper, object) =
        (wrapper.finish(), data.filter(|data| data.is_object() && bytes.is_none()));
    event.json("payload", object.unwrap_or(wrapper.view()));

    let mut attributes = ObjectWriter::new();
    for (name, value) in sent.members().filter(|(name, _)| !MAPPED.contains(&&*name.decode())) {
        attributes.copy(name, value);
    }
    event.json("attributes", attributes.finish().view());
    intake.offer_mapped(event.finish().view(), |Violation { pointer, .. }| {
        let payload =
            if object.is_some() || !pointer.starts_with("/payload/data") { "/data" } else { "" };
        for (ours, theirs) in [("/timestamp", "/time"), ("/payload", payload)] {
            if pointer.starts_with(ours) {
                pointer.replace_range(..ours.len(), theirs);
            }
        }
    })
}

/// A CloudEvent is identified by the combination of its source and its id.
fn identity(sent: JsonRef<'_>, sender: &Sender) -> Result<Uuid, Refusal> {
    let texts = sent
        .pick(["specversion", "source", "id"])
        .map(|value| value?.as_str().filter(|t| !t.is_empty()));
    let required = "is required, and must be a string that is not empty";
    match texts {
        [version, ..] if version.as_deref() != Some("1.0") => {
            Err(Refusal::invalid("/specversion", "must be \"1.0\""))
        }
        [_, None, _] => Err(Refusal::invalid("/source", required)),
        [_, _, None] => Err(Refusal::invalid("/id", required)),
        [_, Some(source), Some(id)] => Ok(sender.claim(&source, id::within_source(&source, &id))),
    }
}

/// The attributes of an event whose data is the request's body.
pub(in crate::ingestion) struct Binary {
    attributes: Vec<(String, String)>,
    media_type: String,
}

impl Binary {
    pub fn of(request: &HttpRequest) -> Result<Self, Problem> {
        let mut attributes = Vec::new();
        for (header, value) in request.headers() {
            let name = match header.as_str().strip_prefix("ce-") {
                Some("datacontenttype") if header_text(request, "content-type").is_some() => {
                    continue;
                }
                Some("data" | "data_base64") => {
                    Err(Problem::bad_request("in binary mode, the data is the body"))?
                }
                Some(name) => name,
                None => continue,
            };
            // Some SDKs do not percent-encode, so a value that fails to decode is used literally.
            let value =
                unquoted(value.as_bytes()).map_or(Cow::Borrowed(value.as_bytes()), Cow::Owned);
            let decoded = percent_decode(&value).decode_utf8();
            let text = decoded.or_else(|_| str::from_utf8(&value).map(Into::into));
            let text =
                text.map_err(|_| Problem::bad_request(format!("{header} is not valid UTF-8")))?;
            attributes.push((name.to_owned(), text.into_owned()));
        }
        attributes.extend(
            header_text(request, "content-type")
                .map(|given| ("datacontenttype".into(), given.into())),
        );
        attributes.sort();
        Ok(Self { attributes, media_type: media_type(request) })
    }

    pub(super) fn read(&self, data: &[u8], intake: &mut Intake<'_>) -> Result<(), Stop> {
        let mut sent = ObjectWriter::new();
        for (name, value) in &self.attributes {
            sent.text(name, value);
        }
        let declared_json = self.media_type.ends_with("json");
        let maybe_json =
            declared_json || matches!(&*self.media_type, "" | "application/x-www-form-urlencoded");
        let is_text =
            maybe_json || self.media_type.starts_with("text/") || self.media_type.ends_with("xml");
        match upload::text(data) {
            _ if data.is_empty() => &mut sent,
            Err(problem) if declared_json => return Err(problem.into()),
            Ok(text) if is_text => match json::read(text.as_bytes()) {
                Ok(json) if maybe_json => {
                    return intake.with_compact(json, |intake, data| {
                        sent.json("data", data);
                        offer(intake, sent.finish().view())
                    });
                }
                Err(error) if declared_json => Err(Problem::from(error))?,
                _ => sent.text("data", &text),
            },
            _ => sent.text("data_base64", &BASE64_STANDARD.encode(data)),
        };
        offer(intake, sent.finish().view())
    }
}

/// Unquotes a header value, if it is a single quoted string.
fn unquoted(value: &[u8]) -> Option<Vec<u8>> {
    let mut quoted = value.strip_prefix(b"\"")?.strip_suffix(b"\"")?.iter();
    let mut content = Vec::new();
    while let Some(byte) = quoted.next() {
        content.push(match byte {
            b'"' => return None,
            b'\\' => *quoted.next()?,
            _ => *byte,
        });
    }
    Some(content)
}

/// Answers the webhook validation handshake. This grants no access: each delivery still needs a
/// key.
pub(in crate::ingestion) fn handshake(request: &HttpRequest) -> HttpResponse {
    let mut answer = HttpResponse::Ok();
    if let Some(origin) = request.headers().get("webhook-request-origin") {
        answer.insert_header(("webhook-allowed-origin", origin.clone()));
        answer.insert_header(("webhook-allowed-rate", "*"));
    }
    answer.insert_header((header::ALLOW, "POST, GET, OPTIONS")).finish()
}
