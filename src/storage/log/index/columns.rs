//! The time, labels and subject of each entry in a segment. Counts and latest values are worked out
//! from these, in place of the entries.

use foldhash::HashMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::hash::BuildHasher;

use crate::event::{Classification, Entry, Filter, Label, Labels, Seq};

/// A segment whose distinct labels and subjects take more than this has no columns, and is read.
const MAX_TEXT_BYTES: usize = 2 << 20;

#[derive(Serialize, Deserialize)]
struct StoredLabels {
    type_name: String,
    source: String,
    classification: Classification,
    tags: Vec<Label>,
}

impl StoredLabels {
    fn view(&self) -> Labels<'_> {
        let Self { type_name, source, classification, tags } = self;
        Labels { type_name, source, classification: *classification, tags }
    }
}

#[derive(Serialize, Deserialize)]
struct StoredRow {
    /// Since the row before, which is mostly one byte.
    seconds: i64,
    nanoseconds: i32,
    labels: u16,
    subject: u16,
}

#[derive(Default, Serialize, Deserialize)]
struct Columns<Text> {
    last: Seq,
    labels: Vec<StoredLabels>,
    subjects: Vec<Option<Text>>,
    rows: Vec<StoredRow>,
}

#[derive(Default)]
pub(super) struct ColumnsBuilder {
    columns: Columns<String>,
    /// The places in the two lists, by hash. A value whose hash is taken is listed again.
    label_places: HashMap<u64, u16>,
    subject_places: HashMap<u64, u16>,
    text_bytes: usize,
    last_second: i64,
}

impl ColumnsBuilder {
    pub fn add(&mut self, entry: &Entry) {
        if self.text_bytes > MAX_TEXT_BYTES {
            return;
        }
        let (labels, subject) = (
            self.place_labels(entry.labels()),
            self.place_subject(entry.processed.subject.as_deref()),
        );
        let time = entry.raw.timestamp;
        let seconds = time.as_second() - std::mem::replace(&mut self.last_second, time.as_second());
        self.columns.rows.push(StoredRow {
            seconds,
            nanoseconds: time.subsec_nanosecond(),
            labels,
            subject,
        });
        self.columns.last = entry.seq();
    }

    fn place_labels(&mut self, labels: Labels<'_>) -> u16 {
        let (list, hash) = (&mut self.columns.labels, self.label_places.hasher().hash_one(labels));
        let known = self
            .label_places
            .get(&hash)
            .filter(|place| list[usize::from(**place)].view() == labels);
        known.copied().unwrap_or_else(|| {
            let Labels { type_name, source, classification, tags } = labels;
            self.text_bytes +=
                type_name.len() + source.len() + tags.iter().map(Label::len).sum::<usize>();
            list.push(StoredLabels {
                type_name: type_name.into(),
                source: source.into(),
                classification,
                tags: tags.into(),
            });
            *self.label_places.entry(hash).insert_entry(list.len() as u16 - 1).get()
        })
    }

    fn place_subject(&mut self, subject: Option<&str>) -> u16 {
        let (list, hash) =
            (&mut self.columns.subjects, self.subject_places.hasher().hash_one(subject));
        let known = self
            .subject_places
            .get(&hash)
            .filter(|place| list[usize::from(**place)].as_deref() == subject);
        known.copied().unwrap_or_else(|| {
            self.text_bytes += subject.map_or(0, str::len);
            list.push(subject.map(Into::into));
            *self.subject_places.entry(hash).insert_entry(list.len() as u16 - 1).get()
        })
    }

    /// Empty if the segment has no columns.
    pub fn finish(self) -> Vec<u8> {
        if self.text_bytes > MAX_TEXT_BYTES {
            Vec::new()
        } else {
            super::summary::encode(&self.columns)
        }
    }
}

/// The matching entries of one segment.
pub struct Rows<'a> {
    labels: Vec<StoredLabels>,
    pub subjects: Vec<Option<&'a str>>,
    pub rows: Vec<Row>,
}

#[derive(Clone, Copy)]
pub struct Row {
    pub seq: Seq,
    pub time: Timestamp,
    /// Its places in the two lists of [`Rows`].
    pub labels: usize,
    pub subject: usize,
}

impl<'a> Rows<'a> {
    /// The filter must not read content. `None` if the columns cannot be read.
    pub(super) fn matching(
        bytes: &'a [u8],
        filter: &Filter,
        range: &std::ops::RangeInclusive<Seq>,
    ) -> Option<Self> {
        let Columns { last, labels, subjects, rows: stored } = postcard::from_bytes(bytes).ok()?;
        let wanted_labels: Vec<_> =
            labels.iter().map(|labels| filter.matches_labels(labels.view())).collect();
        let wanted_subjects: Vec<_> =
            subjects.iter().map(|subject| filter.matches_subject(*subject)).collect();
        let (mut rows, mut second) = (Vec::with_capacity(stored.len()), 0_i64);
        for (seq, row) in (last.checked_sub(stored.len() as Seq)? + 1..).zip(stored) {
            second = second.checked_add(row.seconds)?;
            let (labels, subject) = (usize::from(row.labels), usize::from(row.subject));
            if *wanted_labels.get(labels)? && *wanted_subjects.get(subject)? && range.contains(&seq)
            {
                let time = Timestamp::new(second, row.nanoseconds).ok()?;
                rows.extend(filter.matches_time(time).then_some(Row {
                    seq,
                    time,
                    labels,
                    subject,
                }));
            }
        }
        Some(Self { labels, subjects, rows })
    }

    pub fn labels(&self, place: usize) -> Labels<'_> {
        self.labels[place].view()
    }
}
