//! Conversions between our values and BSON, for documents and queries.

use std::ops::RangeInclusive;

use jiff::Timestamp;
use mongodb::{
    bson::{DateTime, Document, RawBinaryRef, RawBsonRef, RawDocument, doc, spec::BinarySubtype},
    options::FindOptions,
};

use crate::storage::{Order, Result, StoreError};

pub(super) fn date(instant: Timestamp) -> DateTime {
    DateTime::from_millis(instant.as_millisecond())
}

pub(super) fn instant(date: DateTime) -> Result<Timestamp> {
    Timestamp::from_millisecond(date.timestamp_millis()).map_err(damaged)
}

pub(super) fn damaged(cause: impl ToString) -> StoreError {
    StoreError::Damaged(cause.to_string())
}

pub(super) fn binary(bytes: &[u8]) -> RawBsonRef<'_> {
    RawBsonRef::Binary(RawBinaryRef { subtype: BinarySubtype::Generic, bytes })
}

pub(super) fn by_id(order: Order) -> FindOptions {
    let direction = if order == Order::OldestFirst { 1 } else { -1 };
    FindOptions::builder().sort(doc! { "_id": direction }).build()
}

pub(super) fn between(range: RangeInclusive<u64>) -> Document {
    doc! { "$gte": *range.start() as i64, "$lte": *range.end() as i64 }
}

pub(super) fn any_of(numbers: Vec<u64>) -> Document {
    doc! { "$in": numbers.into_iter().map(|number| number as i64).collect::<Vec<_>>() }
}

pub(super) fn id_of(document: &RawDocument) -> Result<u64> {
    Ok(document.get_i64("_id")? as u64)
}
