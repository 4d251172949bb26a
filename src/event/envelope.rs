//! The members that every event has, whatever its type.

use std::{borrow::Cow, collections::HashSet};

use jiff::Timestamp;
use uuid::Uuid;

use super::{
    Arrival, Catalog, Draft, Entry, Event, Expression, Label, Processed, Refusal, Sender,
    Violation,
    builtin::{Checks, PayloadInfo},
    id,
    json::{JsonRef, ObjectWriter, Text},
    rules::subject_of,
    time,
};

const MEMBERS: [&str; 5] = ["id", "timestamp", "source", "type", "payload"];
/// serde_json rejects an object whose first member has this name, and any attribute could end up
/// first in `attributes`.
const RESERVED_NAME: &str = "$serde_json::private::RawValue";

/// An event that has passed validation.
pub struct Submission<'a> {
    pub id: Option<Uuid>,
    /// The sender's own id, if that is no UUID. It is kept as the attribute `id`.
    own_id: Option<Cow<'a, str>>,
    timestamp: Option<Timestamp>,
    pub source: Cow<'a, str>,
    type_name: Cow<'a, str>,
    payload: JsonRef<'a>,
    attributes: Vec<(Text<'a>, JsonRef<'a>)>,
    info: PayloadInfo<'a>,
    subject: Option<&'a Expression>,
}

impl Catalog {
    pub fn validate<'a>(
        &'a self,
        event: JsonRef<'a>,
        sender: &'a Sender,
    ) -> Result<Submission<'a>, Refusal> {
        if !event.is_object() {
            let detail = format!("must be an event object, not {}", event.type_name());
            return Err(Refusal::invalid("", detail));
        }
        // The id is not counted, so that assigning one cannot push an event over the limit.
        if event.get().len() > self.limits.bytes {
            let others = event.members().filter(|(name, _)| name.decode() != "id");
            let lengths = others.map(|(name, value)| name.quoted().len() + value.get().len() + 2);
            self.check_size(lengths.sum::<usize>() + 1)?;
        }

        let mut violations = Vec::new();
        let (members, attributes) = split_members(event, &mut violations);
        let [id, timestamp, source, type_name, payload] = members;
        if payload.is_none() && event.pick(["specversion"])[0].is_some() {
            let detail = "marks a CloudEvent, which is only read at POST /events";
            return Err(Refusal::invalid("/specversion", detail));
        }
        let mut check = Checks { parent: "", violations: &mut violations };
        let id_text = id.and_then(|_| check.read("id", id, id::expected, id::text));
        let uuid = id_text.as_ref().and_then(|text| Uuid::try_parse(text).ok());
        let own_id = id_text.filter(|_| uuid.is_none());
        if own_id.is_some() && attributes.iter().any(|(name, _)| name.decode() == "id") {
            check.violations.push(Violation::new("/id", "is given twice"));
        }
        let timestamp = timestamp.and_then(|given| {
            let text = given.as_str().unwrap_or_default();
            let instant = time::parse(&text);
            if instant.is_none() {
                check.violations.push(Violation::new("/timestamp", time::parse_error(&text)));
            }
            instant
        });
        let source = match source {
            None => Some(sender.default_source().into()),
            given => check.text("source", given),
        };
        let type_name = check.text("type", type_name);
        let payload = check.object("payload", payload.or(Some(JsonRef::EMPTY_OBJECT)));
        let rules = type_name.as_ref().and_then(|name| {
            let refuse = |detail| violations.push(Violation::new("/type", detail));
            self.types.rules_for(name).map_err(refuse).ok()
        });
        let (Some(payload), Some(rules)) = (payload, rules) else { return Err(violations.into()) };

        if let Some(schema) = rules.schema {
            schema.check(payload, "/payload", &mut violations);
        }
        let mut check = Checks { parent: "/payload", violations: &mut violations };
        let info = rules.built_in.map(|read| read(payload, &mut check)).unwrap_or_default();
        match (source, type_name) {
            (Some(source), Some(type_name)) if violations.is_empty() => Ok(Submission {
                id: uuid.or_else(|| Some(id::within_source(&source, own_id.as_ref()?))),
                own_id,
                timestamp,
                source,
                type_name,
                payload,
                attributes,
                info,
                subject: rules.subject,
            }),
            _ => Err(violations.into()),
        }
    }
}

/// Splits an event into its [`MEMBERS`] and its attributes. An `attributes` object is flattened, so
/// that an event read from the feed can be resent unchanged.
fn split_members<'a>(
    event: JsonRef<'a>,
    violations: &mut Vec<Violation>,
) -> ([Option<JsonRef<'a>>; 5], Vec<(Text<'a>, JsonRef<'a>)>) {
    let twice = |name: &str| Violation::at_member(name, "is given twice");
    let mut members = [None; 5];
    let mut attributes = Vec::new();
    let mut miscased = [const { None }; 5];
    for (name, value) in event.members() {
        let decoded = name.decode();
        match MEMBERS.iter().position(|known| known.eq_ignore_ascii_case(&decoded)) {
            Some(index) if MEMBERS[index] == decoded => {
                if members[index].replace(value).is_some() {
                    violations.push(twice(&decoded));
                }
            }
            Some(index) => {
                miscased[index] = Some(decoded);
                attributes.push((name, value));
            }
            None if decoded == "attributes" && (value.is_object() || value.is_null()) => {
                attributes.extend(value.members());
            }
            None => attributes.push((name, value)),
        }
    }

    let members = members.map(|value| value.filter(|value| !value.is_null()));
    for ((expected, member), miscased) in MEMBERS.iter().zip(members).zip(miscased) {
        if let (None, Some(name)) = (member, miscased) {
            violations.push(Violation::at_member(&name, format!("must be spelt \"{expected}\"")));
        }
    }
    if attributes.iter().any(|(name, _)| name.decode() == RESERVED_NAME) {
        violations.push(Violation::at_member(RESERVED_NAME, "is a reserved name"));
    }
    if attributes.len() > 1 {
        let mut seen = HashSet::new();
        let mut names = attributes.iter().map(|(name, _)| name.decode());
        violations.extend(names.find(|name| !seen.insert(name.clone())).map(|name| twice(&name)));
    }
    (members, attributes)
}

impl Submission<'_> {
    /// Enriches the event, and classifies it by its type alone.
    pub fn into_draft(self, id: Uuid, arrival: &Arrival, now: Timestamp) -> Draft {
        let PayloadInfo { classification, tag, subject } = self.info;
        let attributes = (!self.attributes.is_empty() || self.own_id.is_some()).then(|| {
            let mut object = ObjectWriter::new();
            if let Some(id) = &self.own_id {
                object.text("id", id);
            }
            for (name, value) in &self.attributes {
                object.copy(*name, *value);
            }
            object.finish().view().to_owned()
        });
        let event = Event {
            id,
            timestamp: self.timestamp.unwrap_or(arrival.at),
            source: self.source.into(),
            type_name: self.type_name.into(),
            payload: self.payload.to_owned(),
            attributes,
        };

        let attribute =
            || self.attributes.iter().find(|(name, _)| name.decode() == "subject")?.1.as_str();
        let declared = self.subject.and_then(|expression| subject_of(expression, &event));
        let tag = tag.filter(|tag| *tag != event.type_name.as_str()).map(Label::from);
        let processed = Processed {
            received_at: arrival.at,
            enriched_at: now,
            classification,
            tags: [event.type_name.clone()].into_iter().chain(tag).collect(),
            subject: declared
                .map(Label::from)
                .or_else(|| subject.or_else(attribute).map(Label::from)),
            traceparent: arrival.traceparent.clone(),
            sent_by: arrival.sender.key.clone(),
            ..Processed::default()
        };
        Draft {
            entry: Entry::new(0, event, processed),
            dated_by_sender: self.timestamp.is_some(),
            is_inbound: arrival.sender.is_inbound,
        }
    }
}
