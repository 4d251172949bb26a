//! Reads what can be read of a copy of an event, so that a filter can be tried on it.

use jiff::Timestamp;
use uuid::Uuid;

use super::{
    Arrival, Catalog, Entry, Event, Processed, RECORD_TYPE,
    builtin::Checks,
    id,
    json::{JsonRef, ObjectWriter},
    rules::subject_of,
    time,
};

fn text(value: Option<JsonRef<'_>>) -> Option<String> {
    Some(value?.as_str()?.into_owned())
}

impl Catalog {
    /// An event as it was sent, which may be invalid in any way.
    pub fn read_leniently(&self, sent: JsonRef<'_>, arrival: &Arrival) -> Entry {
        let [id, timestamp, source, type_name, payload, attributes] =
            sent.pick(["id", "timestamp", "source", "type", "payload", "attributes"]);
        let payload = payload.unwrap_or(JsonRef::EMPTY_OBJECT);
        let mut others = ObjectWriter::new();
        for (name, value) in sent
            .members()
            .filter(|(name, _)| name.decode() != "payload")
            .chain(attributes.into_iter().flat_map(JsonRef::members))
        {
            others.copy(name, value);
        }
        let event = Event {
            id: text(id).and_then(|id| id.parse().ok()).unwrap_or_default(),
            timestamp: text(timestamp).and_then(|text| time::parse(&text)).unwrap_or(arrival.at),
            source: text(source).as_deref().unwrap_or(arrival.sender.default_source()).into(),
            type_name: text(type_name).unwrap_or_default().into(),
            payload: payload.to_owned(),
            attributes: Some(others.finish().view().to_owned()),
        };

        let rules = self.types.rules_for(&event.type_name).unwrap_or_default();
        let info = rules
            .built_in
            .map(|read| read(payload, &mut Checks { parent: "", violations: &mut Vec::new() }))
            .unwrap_or_default();
        let attribute = || Some(id::text(event.attributes().pick(["subject"])[0]?)?.into_owned());
        let declared = rules.subject.and_then(|expression| subject_of(expression, &event));
        let processed = Processed {
            received_at: arrival.at,
            classification: info.classification,
            tags: [event.type_name.clone()].into_iter().chain(info.tag.map(Into::into)).collect(),
            subject: declared.or(info.subject.map(Into::into)).or_else(attribute).map(Into::into),
            ..Processed::default()
        };
        Entry::new(0, event, processed)
    }
}

impl Entry {
    /// The entry that a fact was made from, as far as the fact tells. It does not tell when that arrived.
    pub fn of_fact(fact: JsonRef<'_>) -> Self {
        let [
            seq,
            kind,
            id,
            occurred_at,
            payload,
            subject,
            source,
            classification,
            tags,
            attributes,
        ] = fact.pick([
            "seq",
            "kind",
            "id",
            "occurredAt",
            "payload",
            "subject",
            "source",
            "classification",
            "tags",
            "attributes",
        ]);
        let (kind, id) = (text(kind).unwrap_or_default(), text(id).unwrap_or_default());
        let mut event = Event {
            id: id.parse().unwrap_or(Uuid::nil()),
            timestamp: text(occurred_at).and_then(|text| time::parse(&text)).unwrap_or_default(),
            source: text(source).as_deref().unwrap_or("records").into(),
            type_name: kind.as_str().into(),
            payload: payload.unwrap_or(JsonRef::EMPTY_OBJECT).to_owned(),
            attributes: attributes.map(JsonRef::to_owned),
        };
        let mut processed = Processed {
            received_at: Timestamp::MAX,
            classification: text(classification)
                .and_then(|text| text.parse().ok())
                .unwrap_or_default(),
            tags: tags.and_then(|tags| serde_json::from_str(tags.get()).ok()).unwrap_or_default(),
            subject: text(subject).map(Into::into),
            ..Processed::default()
        };
        // A record's fact has no source.
        if source.is_none() {
            let mut change = ObjectWriter::new();
            change
                .text("kind", &kind)
                .text("id", &id)
                .json("value", payload.unwrap_or(JsonRef::NULL));
            (event.type_name, event.payload) =
                (RECORD_TYPE.into(), change.finish().view().to_owned());
            (processed.subject, processed.tags) =
                (Some(format!("{kind}/{id}").into()), vec![RECORD_TYPE.into(), kind.into()]);
        }
        Self::new(seq.and_then(|seq| seq.get().parse().ok()).unwrap_or_default(), event, processed)
    }
}
