//! Writes an entry as JSON. Every entry is written on the path of its commit, where serde's
//! escaping of each member's name is costly. A test checks that the text is that of `Serialize`.

use bytestring::ByteString;
use jiff::{Timestamp, fmt::temporal::DateTimePrinter};
use uuid::Uuid;

use super::{Entry, Event, Processed, Seq, json};

struct Writer(String);

impl Writer {
    fn raw(&mut self, json: &str) -> &mut Self {
        self.0.push_str(json);
        self
    }

    fn text(&mut self, text: &str) -> &mut Self {
        json::push_string(&mut self.0, text);
        self
    }

    fn time(&mut self, time: &Timestamp) -> &mut Self {
        // Writing to a string cannot fail.
        let _ = DateTimePrinter::new().print_timestamp(time, &mut self.raw("\"").0);
        self.raw("\"")
    }
}

impl Entry {
    /// The entry as JSON. It is serialised once, and shared by the store and all readers.
    pub fn json(&self) -> &ByteString {
        self.json.get_or_init(|| write(self).into())
    }

    /// Appends the start of an entry's JSON, up to and including the comma after its id.
    pub fn write_json_start(json: &mut String, seq: Seq, id: Uuid) {
        json.push_str(r#"{"seq":"#);
        json.push_str(itoa::Buffer::new().format(seq));
        json.push_str(r#","raw":{"id":""#);
        json.push_str(id.hyphenated().encode_lower(&mut Uuid::encode_buffer()));
        json.push_str(r#"","#);
    }
}

fn write(entry: &Entry) -> Box<str> {
    let mut out = Writer(String::with_capacity(entry.size() + 32));
    let Event { id, timestamp, source, type_name, payload, attributes } = &entry.raw;
    Entry::write_json_start(&mut out.0, entry.seq(), *id);
    out.raw(r#""timestamp":"#).time(timestamp);
    out.raw(r#","source":"#).text(source).raw(r#","type":"#).text(type_name);
    out.raw(r#","payload":"#).raw(payload.view().get());
    if let Some(attributes) = attributes {
        out.raw(r#","attributes":"#).raw(attributes.view().get());
    }

    let Processed {
        received_at,
        enriched_at,
        classification,
        tags,
        subject,
        traceparent,
        sent_by,
        erased,
        former_size,
    } = &entry.processed;
    out.raw(r#"},"processed":{"receivedAt":"#).time(received_at);
    out.raw(r#","enrichedAt":"#).time(enriched_at);
    out.raw(r#","classification":""#).raw(classification.as_str()).raw(r#"","tags":["#);
    for (index, tag) in tags.iter().enumerate() {
        out.raw(if index > 0 { "," } else { "" }).text(tag);
    }
    out.raw(r#"],"subject":"#);
    match subject {
        Some(subject) => out.text(subject),
        None => out.raw("null"),
    };
    for (name, value) in [(r#","traceparent":"#, traceparent), (r#","sentBy":"#, sent_by)] {
        if let Some(value) = value {
            out.raw(name).text(value);
        }
    }
    if *erased {
        out.raw(r#","erased":true"#);
    }
    if let Some(size) = former_size {
        out.raw(r#","formerSize":"#).raw(itoa::Buffer::new().format(*size));
    }
    out.raw("}}");
    out.0.into()
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        option,
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;
    use crate::event::{Classification, example};

    fn text() -> impl Strategy<Value = String> {
        vec(prop_oneof![9 => prop::char::range('a', 'z'), 1 => any::<char>()], 0..30)
            .prop_map(String::from_iter)
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn it_writes_what_serde_does(
            texts in [text(), text()],
            tags in vec(text(), 0..3),
            [subject, traceparent, sent_by, note] in [(); 4].map(|()| option::of(text())),
            nanoseconds in -1_i128 << 65..1 << 67,
            seq: u64,
            class in 0..3_usize,
        ) {
            let mut entry = example(serde_json::json!({ "text": texts[0] }));
            entry.renumber(seq);
            [entry.raw.source, entry.raw.type_name] = texts.map(Into::into);
            entry.raw.timestamp = Timestamp::from_nanosecond(nanoseconds).unwrap();
            entry.raw.attributes = note.map(|note| example(note.into()).raw.payload);
            entry.processed = Processed {
                classification: Classification::ALL[class],
                tags: tags.into_iter().map(Into::into).collect(),
                subject: subject.map(Into::into),
                traceparent: traceparent.map(Into::into),
                sent_by: sent_by.map(Into::into),
                ..entry.processed
            };
            for entry in [entry.erased(), entry] {
                prop_assert_eq!(&*write(&entry), json::to_string(&entry));
            }
        }
    }
}
