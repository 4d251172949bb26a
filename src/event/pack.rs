//! Many events in one queue message, as JSON lines.
//!
//! A header line `[receivedAt, traceparent, id, sender]` applies to the events after it, and may
//! lack its last two elements. Every other line is one event as its sender wrote it, with its id.
//! A replayed event may lack an id, and then gets that of the header line before it.

use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;
use uuid::Uuid;

use super::{
    Arrival, Draft, Sender,
    json::{self, JsonRef},
};

pub const CONTENT_TYPE: &str = "application/vnd.throughline.pack+jsonl";

/// Messages are filled up to this size. A single large event may exceed it.
pub const TARGET_BYTES: usize = 1 << 20;

/// Moving more drafts into another part would cost more than a message of their own.
const MAX_MOVED_DRAFTS: usize = 32;
/// The number of a request's events is guessed from the size of the first, or at least this one.
const MIN_USUAL_EVENT_BYTES: usize = 200;

/// Consecutive events of one request. Parts can be concatenated into one message.
#[derive(Debug)]
pub struct Part {
    pub lines: String,
    /// The drafts of its first events, which a consumer in this process then need not parse.
    pub drafts: Vec<Draft>,
    pub events: usize,
    /// The last event of the request's previous part, which should be stored before this one.
    pub follows: Option<Uuid>,
}

impl Part {
    /// Whether [`Self::append`] would leave a message of the right size, and drafts with no hole.
    pub fn has_room_for(&self, next: &Self) -> bool {
        next.follows.is_none()
            && self.lines.len() + next.lines.len() <= TARGET_BYTES
            && (next.drafts.is_empty()
                || self.drafts.len() == self.events && next.drafts.len() <= MAX_MOVED_DRAFTS)
    }

    pub fn append(&mut self, mut next: Self) {
        self.lines.push_str(&next.lines);
        self.drafts.append(&mut next.drafts);
        self.events += next.events;
    }
}

/// Packs the events of one request.
pub struct Writer {
    arrival_line: String,
    capacity: usize,
    parts: Vec<Part>,
    last_id: Option<Uuid>,
}

impl Writer {
    pub fn new(arrival: &Arrival, expected_bytes: usize) -> Self {
        Self {
            arrival_line: header_line(arrival, None),
            capacity: (expected_bytes + expected_bytes / 4 + 192).min(TARGET_BYTES),
            parts: Vec::new(),
            last_id: None,
        }
    }

    /// Adds a valid event. If `is_id_generated`, the event's text lacks `id`, so it is inserted.
    pub fn push(
        &mut self,
        event: JsonRef<'_>,
        id: Uuid,
        is_id_generated: bool,
        draft: Option<Draft>,
    ) {
        let length = event.get().len() + 64;
        if self.parts.last().is_none_or(|part| part.lines.len() + length > TARGET_BYTES) {
            let mut lines = String::with_capacity(self.capacity);
            lines.push_str(&self.arrival_line);
            let drafts = Vec::with_capacity(
                draft
                    .as_ref()
                    .map_or(0, |_| self.capacity / event.get().len().max(MIN_USUAL_EVENT_BYTES)),
            );
            self.parts.push(Part { lines, drafts, events: 0, follows: self.last_id });
        }
        let Some(Part { lines, drafts, events, .. }) = self.parts.last_mut() else { return };
        drafts.extend(draft.filter(|_| drafts.len() == *events));
        *events += 1;
        if is_id_generated {
            let mut buffer = Uuid::encode_buffer();
            lines.extend([r#"{"id":""#, id.hyphenated().encode_lower(&mut buffer), "\""]);
            for (name, value) in event.members().filter(|(name, _)| name.decode() != "id") {
                lines.extend([",", name.quoted(), ":", value.get()]);
            }
            lines.push_str("}\n");
        } else {
            lines.extend([event.get(), "\n"]);
        }
        self.last_id = Some(id);
    }

    pub fn finish(self) -> Vec<Part> {
        self.parts
    }
}

/// A line that is expected to hold an event, but has not been validated.
pub struct Line<'a> {
    pub text: &'a [u8],
    pub arrival: Arrival,
    /// The id to assign if the event has none.
    pub fallback_id: Option<Uuid>,
}

impl Line<'_> {
    /// Appends the line to a message unchanged, valid or not. Returns false, and appends nothing,
    /// if it would not be read back as a single event line.
    pub fn append_to(&self, message: &mut Vec<u8>) -> bool {
        let fits = self.text.starts_with(b"{") && !self.text.contains(&b'\n');
        if fits {
            let header = header_line(&self.arrival, self.fallback_id);
            message.extend([header.as_bytes(), self.text, b"\n"].into_iter().flatten());
        }
        fits
    }
}

fn header_line(Arrival { at, traceparent, sender }: &Arrival, id: Option<Uuid>) -> String {
    json::to_string(&(at, traceparent, id, sender.if_known())) + "\n"
}

/// Iterates over the event lines of a message, applying its header lines to them.
pub fn read(message: &[u8], mut arrival: Arrival) -> impl Iterator<Item = Line<'_>> {
    #[derive(Deserialize)]
    struct Header<'a>(
        Timestamp,
        #[serde(borrow)] Option<&'a str>,
        #[serde(default)] Option<Uuid>,
        #[serde(default)] Option<Arc<Sender>>,
    );

    let (mut start, mut fallback_id) = (0, None);
    let ends = memchr::memchr_iter(b'\n', message).chain([message.len()]);
    ends.filter_map(move |end| {
        let text = &message[start..end];
        start = end + 1;
        if text.starts_with(b"[")
            && let Ok(Header(at, traceparent, id, sender)) = serde_json::from_slice(text)
        {
            (arrival, fallback_id) = (Arrival::new(at, traceparent).sent_by(sender), id);
            return None;
        }
        (!text.is_empty()).then(|| Line {
            text,
            arrival: arrival.clone(),
            fallback_id: fallback_id.take(),
        })
    })
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    proptest! {
        #![proptest_config(Config { cases: 24, rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn joined_parts_give_back_every_event_in_order_with_its_arrival(
            requests in prop::collection::vec(
                prop::collection::vec(prop_oneof![0..200_usize, 0..600_000_usize], 1..8), 1..4)
        ) {
            let (mut message, mut sent) = (String::new(), Vec::new());
            for (second, sizes) in requests.iter().enumerate() {
                let sender = (second == 1).then(|| Sender { key: Some("k".into()), ..Sender::default() });
                let arrival = Arrival::new(Timestamp::from_second(second as i64).unwrap(), None)
                    .sent_by(sender.map(Arc::new));
                let mut writer = Writer::new(&arrival, 0);
                for size in sizes {
                    let (id, text) = (Uuid::now_v7(), "x".repeat(*size));
                    let event = format!(r#"{{"id":null,"text":"\n{text}"}}"#);
                    writer.push(json::compact(&event).view(), id, true, None);
                    sent.push((format!(r#"{{"id":"{id}","text":"\n{text}"}}"#), arrival.clone()));
                }
                let mut previous: Option<String> = None;
                for part in writer.finish() {
                    prop_assert!(part.lines.len() <= TARGET_BYTES);
                    prop_assert_eq!(part.follows.map(String::from), previous);
                    previous = part.lines.lines().last().map(|line| line[7..43].to_owned());
                    message += &part.lines;
                }
            }
            let got = read(message.as_bytes(), Arrival::now(None))
                .map(|line| (String::from_utf8(line.text.to_vec()).unwrap(), line.arrival));
            prop_assert!(got.eq(sent));
        }
    }
}
