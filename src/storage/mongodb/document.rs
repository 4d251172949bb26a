//! An entry as a document.
//!
//! `raw` and `processed` are native, so that users can query them. Whatever BSON cannot hold
//! exactly is also kept as text under `exact`, and is then what readers are given.

use jiff::Timestamp;
use mongodb::bson::{
    RawArrayBuf, RawBsonRef, RawDocument, RawDocumentBuf,
    raw::{CStr, cstr},
};

use super::{
    payload,
    values::{damaged, date, id_of, instant},
};
use crate::{
    event::{Entry, Event, Processed, json::Json},
    storage::Result,
};

pub(super) fn encode(entry: &Entry) -> RawDocumentBuf {
    let (event, added) = (&entry.raw, &entry.processed);
    let mut exact = None;
    let mut keep_text = |name: &CStr, text: &str| {
        exact.get_or_insert_with(RawDocumentBuf::new).append(name, text);
    };

    let mut raw = payload::with_capacity(entry.size());
    raw.append(cstr!("id"), &*event.id.hyphenated().encode_lower(&mut uuid::Uuid::encode_buffer()));
    raw.append(cstr!("timestamp"), date(event.timestamp));
    if event.timestamp.subsec_nanosecond() % 1_000_000 != 0 {
        keep_text(cstr!("timestamp"), &event.timestamp.to_string());
    }
    raw.append(cstr!("source"), event.source.as_str());
    raw.append(cstr!("type"), event.type_name.as_str());
    let objects = [
        (cstr!("payload"), Some(&event.payload)),
        (cstr!("attributes"), event.attributes.as_ref()),
    ];
    for (name, json) in objects {
        let Some(json) = json.map(Json::view) else { continue };
        let (native, is_exact) = payload::to_bson(json);
        raw.append(name, native);
        if !is_exact {
            keep_text(name, json.get());
        }
    }

    let mut processed = payload::with_capacity(256);
    processed.append(cstr!("receivedAt"), date(added.received_at));
    processed.append(cstr!("enrichedAt"), date(added.enriched_at));
    processed.append(cstr!("classification"), added.classification.as_str());
    processed
        .append(cstr!("tags"), added.tags.iter().map(|tag| tag.as_str()).collect::<RawArrayBuf>());
    processed
        .append(cstr!("subject"), added.subject.as_deref().map_or(RawBsonRef::Null, Into::into));
    if let Some(traceparent) = added.traceparent.as_deref() {
        processed.append(cstr!("traceparent"), traceparent);
    }
    if let Some(sent_by) = added.sent_by.as_deref() {
        processed.append(cstr!("sentBy"), sent_by);
    }
    if let Some(size) = added.former_size {
        processed.append(cstr!("erased"), added.erased);
        processed.append(cstr!("formerSize"), i64::from(size));
    }

    let mut document = payload::with_capacity(entry.size() + 128);
    document.append(cstr!("_id"), entry.seq() as i64);
    document.append(cstr!("raw"), raw);
    document.append(cstr!("processed"), processed);
    if let Some(exact) = exact {
        document.append(cstr!("exact"), exact);
    }
    if let Some(change) = entry.record_change() {
        let key = [(cstr!("kind"), change.key.kind), (cstr!("id"), change.key.id)];
        document.append(cstr!("record"), RawDocumentBuf::from_iter(key));
    }
    document
}

pub(super) fn decode(document: &RawDocument) -> Result<Entry> {
    let [raw, processed, exact] = fields(Some(document), ["raw", "processed", "exact"])?;
    let [id, timestamp, source, type_name, payload, attributes] =
        fields(raw.document(), ["id", "timestamp", "source", "type", "payload", "attributes"])?;
    let [exact_timestamp, exact_payload, exact_attributes] =
        fields(exact.document(), ["timestamp", "payload", "attributes"])?;
    let [
        received_at,
        enriched_at,
        classification,
        tags,
        subject,
        traceparent,
        sent_by,
        former_size,
    ] = fields(
        processed.document(),
        [
            "receivedAt",
            "enrichedAt",
            "classification",
            "tags",
            "subject",
            "traceparent",
            "sentBy",
            "formerSize",
        ],
    )?;

    let json = |native: &Field<'_>, exact: &Field<'_>| -> Result<Json> {
        Ok(Json::parse(match exact.text() {
            Some(text) => text.to_owned(),
            None => payload::to_json(native.required(RawBsonRef::as_document)?)?,
        })?)
    };
    let event = Event {
        id: id.required(RawBsonRef::as_str)?.parse().map_err(damaged)?,
        timestamp: match exact_timestamp.text() {
            Some(text) => text.parse().map_err(damaged)?,
            None => timestamp.instant()?,
        },
        source: source.required(RawBsonRef::as_str)?.into(),
        type_name: type_name.required(RawBsonRef::as_str)?.into(),
        payload: json(&payload, &exact_payload)?,
        attributes: attributes.value.map(|_| json(&attributes, &exact_attributes)).transpose()?,
    };
    let tags = tags.required(RawBsonRef::as_array)?.into_iter();
    let processed = Processed {
        received_at: received_at.instant()?,
        enriched_at: enriched_at.instant()?,
        classification: classification.required(RawBsonRef::as_str)?.parse().map_err(damaged)?,
        tags: tags
            .map(|tag| Ok(tag?.as_str().ok_or_else(|| damaged("a tag is not text"))?.into()))
            .collect::<Result<_>>()?,
        subject: subject.text().map(Into::into),
        traceparent: traceparent.text().map(Into::into),
        sent_by: sent_by.text().map(Into::into),
        erased: former_size.value.is_some(),
        former_size: former_size.value.and_then(RawBsonRef::as_i64).map(|size| size as u32),
    };
    Ok(Entry::new(id_of(document)?, event, processed))
}

struct Field<'a> {
    name: &'static str,
    value: Option<RawBsonRef<'a>>,
}

/// The named fields in one pass, since a raw document is searched from its start each time.
fn fields<'a, const N: usize>(
    document: Option<&'a RawDocument>,
    names: [&'static str; N],
) -> Result<[Field<'a>; N]> {
    let mut fields = names.map(|name| Field { name, value: None });
    for element in document.into_iter().flatten() {
        let (name, value) = element?;
        if let Some(field) = fields.iter_mut().find(|field| field.name == name.as_str()) {
            field.value = Some(value);
        }
    }
    Ok(fields)
}

impl<'a> Field<'a> {
    fn required<T>(&self, read: fn(RawBsonRef<'a>) -> Option<T>) -> Result<T> {
        self.value.and_then(read).ok_or_else(|| damaged(format!("an entry lacks {}", self.name)))
    }

    fn text(&self) -> Option<&'a str> {
        self.value?.as_str()
    }

    fn document(&self) -> Option<&'a RawDocument> {
        self.value?.as_document()
    }

    fn instant(&self) -> Result<Timestamp> {
        instant(self.required(RawBsonRef::as_datetime)?)
    }
}
