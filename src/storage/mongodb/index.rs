//! The index: in `segments`, one document per segment, with a multikey index on its keys. Each part
//! of a summary has a collection of its own.

use std::{ops::RangeInclusive, sync::Arc};

use async_trait::async_trait;
use mongodb::{
    bson::{RawArrayBuf, RawDocument, RawDocumentBuf, doc, rawdoc},
    options::Hint,
};

use super::{
    MongoStore,
    values::{any_of, between, binary, by_id, id_of},
};
use crate::storage::{
    IndexStore, Order, Result,
    log::index::{Keys, Segment, Summary, SummaryPart},
};

pub(super) const SEGMENTS: &str = "segments";

fn document(segment: &Segment) -> RawDocumentBuf {
    rawdoc! {
        "_id": segment.number as i64,
        "keys": segment.keys().collect::<RawArrayBuf>(),
        "postings": binary(&segment.postings),
    }
}

#[async_trait]
impl IndexStore for MongoStore {
    async fn add_segments(&self, segments: Vec<Segment>) -> Result<()> {
        for segment in segments {
            self.add_missing(SEGMENTS, vec![document(&segment)]).await?;
        }
        Ok(())
    }

    async fn replace_segment(&self, segment: Segment) -> Result<()> {
        let (segments, id) = (self.collection(SEGMENTS), doc! { "_id": segment.number as i64 });
        for part in SummaryPart::ALL.into_iter().rev() {
            self.remove(part.table(), id.clone()).await?;
        }
        self.run(async move { Ok(segments.replace_one(id, document(&segment)).await.map(drop)?) })
            .await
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

    async fn put_summaries(&self, summaries: Vec<Arc<Summary>>) -> Result<()> {
        for (summary, part) in
            summaries.iter().flat_map(|summary| SummaryPart::ALL.map(|part| (summary, part)))
        {
            let (collection, id) =
                (self.collection(part.table()), doc! { "_id": summary.number as i64 });
            let document =
                rawdoc! { "version": Summary::VERSION, "bytes": binary(summary.part(part)) };
            self.run(async move { Ok(collection.replace_one(id, document).upsert(true).await?) })
                .await?;
        }
        Ok(())
    }

    async fn summary_parts(
        &self,
        part: SummaryPart,
        numbers: Vec<u64>,
    ) -> Result<Vec<(u64, Vec<u8>)>> {
        let (count, mut options) = (numbers.len(), by_id(Order::OldestFirst));
        options.projection = Some(doc! { "bytes": 1 });
        let filter = doc! { "_id": any_of(numbers), "version": Summary::VERSION };
        let read =
            |found: &RawDocument| Ok((id_of(found)?, found.get_binary("bytes")?.bytes.to_vec()));
        self.page(part.table(), (filter, options), count, read, |(_, bytes)| bytes.len()).await
    }

    async fn summarised(&self, numbers: RangeInclusive<u64>) -> Result<Vec<u64>> {
        let count = numbers.clone().count();
        let filter = doc! { "_id": between(numbers), "version": Summary::VERSION };
        self.ids(SummaryPart::Words.table(), (filter, by_id(Order::OldestFirst)), count).await
    }

    async fn remove_segments_below(&self, number: u64) -> Result<()> {
        for collection in SummaryPart::ALL.map(SummaryPart::table).into_iter().chain([SEGMENTS]) {
            self.remove(collection, doc! { "_id": { "$lt": number as i64 } }).await?;
        }
        Ok(())
    }
}
