//! One segment of the inverted index: a fixed range of seqs, and for each key, the entries in that
//! range that have it.
//!
//! The keys and the layout of `postings` are part of the stored format.

use std::ops::RangeInclusive;

use jiff::Timestamp;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::event::{Entry, Filter, Seq};

pub(super) const ENTRIES: u64 = 4096;

#[derive(Clone, Copy)]
enum Field {
    Type = 1,
    Source = 2,
    Subject = 3,
    Classification = 4,
    Tag = 5,
}

impl Field {
    /// Never negative. Hash collisions are harmless, since the results are filtered again.
    fn key(self, value: &str) -> i64 {
        (xxh3_64_with_seed(value.as_bytes(), self as u64) >> 1) as i64
    }
}

/// One key per second. These keys are always negative, and sort in time order.
fn time_key(instant: Timestamp) -> i64 {
    instant.as_second() - (1 << 40)
}

pub(super) fn keys_of(entry: &Entry) -> impl Iterator<Item = i64> {
    let (raw, processed) = (&entry.raw, &entry.processed);
    let always = [
        time_key(raw.timestamp),
        Field::Type.key(&raw.type_name),
        Field::Source.key(&raw.source),
        Field::Classification.key(processed.classification.as_str()),
    ];
    let subject = processed.subject.iter().map(|subject| Field::Subject.key(subject));
    let tags = processed.tags.iter().map(|tag| Field::Tag.key(tag));
    always.into_iter().chain(subject).chain(tags)
}

/// One condition of a filter, as the keys that may match it.
#[derive(Clone, Debug)]
pub enum Keys {
    AnyOf(Vec<i64>),
    Between(RangeInclusive<i64>),
}

impl Keys {
    /// The most selective come first. A type prefix stands for those of `known_types` that begin
    /// with it. If not all types are known, it is left to the filter.
    pub(super) fn of(filter: &Filter, known_types: Option<&[&str]>) -> Vec<Self> {
        let classifications = filter.classifications.iter().map(|wanted| wanted.as_str());
        let time = (filter.since.is_some() || filter.until.is_some()).then(|| {
            let since = time_key(filter.since.unwrap_or(Timestamp::MIN));
            Self::Between(since..=time_key(filter.until.unwrap_or(Timestamp::MAX)))
        });
        let conditions = [
            Self::any_of(Field::Subject, &filter.subjects),
            Self::any_of(Field::Source, &filter.sources),
            Self::any_of(Field::Tag, &filter.tags),
            Self::of_types(&filter.types, known_types),
            Self::any_of(Field::Classification, &classifications.collect::<Vec<_>>()),
            time,
        ];
        let of_key = filter.within.iter().flat_map(|outer| Self::of(outer, known_types));
        of_key.chain(conditions.into_iter().flatten()).collect()
    }

    fn any_of(field: Field, values: &[impl AsRef<str>]) -> Option<Self> {
        let keys = values.iter().map(|value| field.key(value.as_ref()));
        (!values.is_empty()).then(|| Self::AnyOf(keys.collect()))
    }

    fn of_types(wanted: &[String], known_types: Option<&[&str]>) -> Option<Self> {
        if !wanted.iter().any(|wanted| wanted.ends_with('*')) {
            return Self::any_of(Field::Type, wanted);
        }
        let is_wanted =
            |name: &&&str| wanted.iter().any(|wanted| Filter::type_matches(wanted, name));
        let names = known_types?.iter().filter(is_wanted);
        Some(Self::AnyOf(names.map(|name| Field::Type.key(name)).collect()))
    }

    pub(super) fn contains(&self, key: i64) -> bool {
        match self {
            Self::AnyOf(keys) => keys.contains(&key),
            Self::Between(range) => range.contains(&key),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub number: u64,
    /// For each key in ascending order, little-endian: the key (i64), a count (u16), and that many
    /// offsets from the segment's first seq (u16).
    pub postings: Vec<u8>,
}

impl Segment {
    /// The number of the segment that holds `seq`.
    pub fn holding(seq: Seq) -> u64 {
        seq.saturating_sub(1) / ENTRIES
    }

    pub(super) fn seqs(number: u64) -> RangeInclusive<Seq> {
        number * ENTRIES + 1..=(number + 1) * ENTRIES
    }

    pub fn keys(&self) -> impl Iterator<Item = i64> {
        self.lists().map(|(key, _)| key)
    }

    fn lists(&self) -> impl Iterator<Item = (i64, &[[u8; 2]])> {
        let mut rest = self.postings.as_slice();
        std::iter::from_fn(move || {
            let (key, after) = rest.split_first_chunk()?;
            let (count, after) = after.split_first_chunk()?;
            let offsets;
            (offsets, rest) =
                after.split_at_checked(2 * usize::from(u16::from_le_bytes(*count)))?;
            Some((i64::from_le_bytes(*key), offsets.as_chunks().0))
        })
    }

    /// The seqs that may match all of the conditions, oldest first.
    pub(super) fn candidates(&self, conditions: &[Keys]) -> Vec<Seq> {
        matching_all(self.number, conditions, |keys| {
            let lists = self.lists().filter(|(key, _)| keys.contains(*key));
            lists.flat_map(|(_, offsets)| offsets).map(|offset| u16::from_le_bytes(*offset))
        })
    }
}

pub(super) fn matching_all<'k, I: Iterator<Item = u16>>(
    number: u64,
    conditions: &'k [Keys],
    offsets_with: impl Fn(&'k Keys) -> I,
) -> Vec<Seq> {
    let mut matched = [0_u8; ENTRIES as usize];
    for (index, keys) in conditions.iter().enumerate() {
        for offset in offsets_with(keys) {
            if let Some(count) = matched.get_mut(usize::from(offset)) {
                *count += u8::from(usize::from(*count) == index);
            }
        }
    }
    let counted = Segment::seqs(number).zip(matched);
    counted
        .filter(|(_, matched)| usize::from(*matched) == conditions.len())
        .map(|(seq, _)| seq)
        .collect()
}
