//! The `segments` collection: one document per segment, with a multikey index on its keys.

use std::ops::RangeInclusive;

use async_trait::async_trait;
use mongodb::{
    bson::{RawArrayBuf, RawDocument, doc, rawdoc},
    options::Hint,
};

use super::{
    MongoStore,
    values::{any_of, between, binary, by_id, id_of},
};
use crate::storage::{
    IndexStore, Order, Result,
    log::index::{Keys, Segment},
};

const SEGMENTS: &str = "segments";

#[async_trait]
impl IndexStore for MongoStore {
    async fn add_segments(&self, segments: Vec<Segment>) -> Result<()> {
        for segment in segments {
            let document = rawdoc! {
                "_id": segment.number as i64,
                "keys": segment.keys().collect::<RawArrayBuf>(),
                "postings": binary(&segment.postings),
            };
            self.add_missing(SEGMENTS, vec![document]).await?;
        }
        Ok(())
    }

    async fn last_segment(&self) -> Result<Option<u64>> {
        Ok(self.ids(SEGMENTS, (doc! {}, by_id(Order::NewestFirst)), 1).await?.pop())
    }

    async fn segments_with(
        &self,
        keys: &Keys,
        numbers: RangeInclusive<u64>,
        order: Order,
        limit: usize,
    ) -> Result<Vec<u64>> {
        let keys = match keys {
            Keys::AnyOf(keys) => doc! { "$in": keys },
            Keys::Between(keys) => {
                doc! { "$elemMatch": { "$gte": keys.start(), "$lte": keys.end() } }
            }
        };
        let mut options = by_id(order);
        options.hint = Some(Hint::Name("keys".into()));
        self.ids(SEGMENTS, (doc! { "keys": keys, "_id": between(numbers) }, options), limit).await
    }

    async fn segments(&self, numbers: Vec<u64>) -> Result<Vec<Segment>> {
        let (count, mut options) = (numbers.len(), by_id(Order::OldestFirst));
        options.projection = Some(doc! { "postings": 1 });
        let read = |found: &RawDocument| {
            Ok(Segment {
                number: id_of(found)?,
                postings: found.get_binary("postings")?.bytes.into(),
            })
        };
        self.page(SEGMENTS, (doc! { "_id": any_of(numbers) }, options), count, read, |_| 0).await
    }

    async fn remove_segments_below(&self, number: u64) -> Result<()> {
        self.remove(SEGMENTS, doc! { "_id": { "$lt": number as i64 } }).await.map(drop)
    }
}
