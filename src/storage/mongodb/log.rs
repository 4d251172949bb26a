//! The `events` collection, whose `_id` is the seq.

use std::ops::RangeInclusive;

use async_trait::async_trait;
use futures_util::{FutureExt, future::join};
use mongodb::{
    bson::{Document, RawDocumentBuf, doc, raw::cstr},
    error::IndexedWriteError,
    options::{FindOptions, Hint},
};
use tokio::task::yield_now;

use super::{MongoStore, any_of, between, by_id, clashing_index, document, id_of, write_errors};
use crate::{
    event::{Entry, Framed, RecordKey, Seq},
    storage::{Clash, Inserted, LogStore, Order, RecordStore, Result, Select},
};

pub(super) const EVENTS: &str = "events";

/// A larger insert is several writes, each encoded while the one before it is in flight.
const WRITE_ENTRIES: usize = 2000;

/// The errors that are known to be the document's fault. Any other may be the server's state, such
/// as a write block, and must not cost an event its retries.
const DOCUMENT_ERRORS: [i32; 17] = [
    15, 22, 10334, // too deep, not valid BSON, too large
    121,   // fails the collection's validator
    11000, // clashes on a user's unique index
    // A user's index cannot hold it: arrays, geometry, the language of a text, a long key.
    171, 201, 13026, 13027, 13068, 16746, 16755, 16766, 16804, 17261, 17262, 17280,
];

fn clash(error: &IndexedWriteError) -> Option<Clash> {
    match clashing_index(error) {
        Some("_id_") => Some(Clash::Seq),
        Some("raw_id") => Some(Clash::Id),
        _ => (DOCUMENT_ERRORS.contains(&error.code))
            .then(|| Clash::Refused(format!("MongoDB error {}: {}", error.code, error.message))),
    }
}

impl MongoStore {
    fn encode(&self, entries: &[&Entry]) -> Vec<RawDocumentBuf> {
        let mut documents: Vec<_> = entries.iter().map(|entry| document::encode(entry)).collect();
        if let Some(last) = documents.last_mut() {
            last.append(cstr!("committer"), self.node);
        }
        documents
    }

    async fn write(&self, documents: Vec<RawDocumentBuf>) -> Result<Inserted> {
        let events = self.collection(EVENTS);
        self.run(async move {
            let Err(error) = events.insert_many(&documents).await else {
                return Ok(Inserted { count: documents.len(), stopped_by: None });
            };
            let first = write_errors(&error).and_then(<[_]>::first);
            match first.and_then(|first| Some((first.index, clash(first)?))) {
                Some((count, clash)) => Ok(Inserted { count, stopped_by: Some(clash) }),
                None => Err(error.into()),
            }
        })
        .await
    }
}

#[async_trait]
impl LogStore for MongoStore {
    async fn head(&self) -> Result<Seq> {
        Ok(self.ids(EVENTS, (doc! {}, by_id(Order::NewestFirst)), 1).await?.pop().unwrap_or(0))
    }

    async fn insert(&self, entries: &[&Entry]) -> Result<Inserted> {
        self.note_insert(entries.len());
        let mut writes = entries.chunks(WRITE_ENTRIES).map(|entries| self.encode(entries));
        let (mut next, mut count) = (writes.next(), 0);
        while let Some(documents) = next {
            // The yield lets this write go out before the processor turns to the next.
            let encoding = yield_now().map(|()| writes.next());
            let written;
            (written, next) = join(self.write(documents), encoding).await;
            let written = written?;
            count += written.count;
            if written.stopped_by.is_some() {
                return Ok(Inserted { count, ..written });
            }
        }
        Ok(Inserted { count, stopped_by: None })
    }

    async fn read(&self, select: Select, order: Order, limit: usize) -> Result<Vec<Entry>> {
        let query = match select {
            Select::Range(range) if range.is_empty() => return Ok(Vec::new()),
            Select::Range(range) => (doc! { "_id": between(range) }, by_id(order)),
            Select::Seqs(seqs) => (doc! { "_id": any_of(seqs) }, by_id(order)),
            Select::Ids(ids) => {
                let ids: Vec<String> = ids.into_iter().map(String::from).collect();
                (doc! { "raw.id": { "$in": ids } }, FindOptions::default())
            }
        };
        self.page(EVENTS, query, limit, document::decode, Entry::size).await
    }

    async fn frames(&self, range: RangeInclusive<Seq>, limit: usize) -> Result<Vec<Framed>> {
        let query = (doc! { "_id": between(range) }, by_id(Order::OldestFirst));
        self.page(EVENTS, query, limit, document::frame, |frame| frame.text.len()).await
    }

    async fn remove_events(&self, range: RangeInclusive<Seq>) -> Result<()> {
        let filter = doc! { "_id": between(range), "record": { "$exists": false } };
        self.remove(EVENTS, filter).await.map(drop)
    }

    async fn watch(&self, heard: &(dyn Fn(Seq) + Send + Sync)) {
        self.follow_changes(heard).await;
    }
}

fn versions_of(key: &RecordKey, through: Seq) -> Document {
    doc! { "record.kind": &key.kind, "record.id": &key.id, "_id": { "$lte": through as i64 } }
}

fn by_record() -> FindOptions {
    let sort = doc! { "record.kind": 1, "record.id": 1, "_id": -1 };
    FindOptions::builder().sort(sort).hint(Hint::Name("record".into())).build()
}

#[async_trait]
impl RecordStore for MongoStore {
    async fn record(&self, key: &RecordKey, through: Seq) -> Result<Option<Entry>> {
        let query = (versions_of(key, through), by_record());
        Ok(self.page(EVENTS, query, 1, document::decode, Entry::size).await?.pop())
    }

    async fn record_versions(
        &self,
        kind: &str,
        after: &str,
        through: Seq,
        limit: usize,
    ) -> Result<Vec<(String, Seq)>> {
        let filter = doc! {
            "record.kind": kind, "record.id": { "$gt": after }, "_id": { "$lte": through as i64 },
        };
        let mut options = by_record();
        options.projection = Some(doc! { "record.id": 1 });
        let read = |found: &mongodb::bson::RawDocument| {
            Ok((found.get_document("record")?.get_str("id")?.to_owned(), id_of(found)?))
        };
        self.page(EVENTS, (filter, options), limit, read, |_| 0).await
    }

    async fn remove_record_versions(&self, versions: Vec<(RecordKey, Seq)>) -> Result<()> {
        for some in versions.chunks(200) {
            let each: Vec<_> = some.iter().map(|(key, seq)| versions_of(key, *seq)).collect();
            let (events, filter) = (self.collection(EVENTS), doc! { "$or": each });
            let hint = Hint::Name("record".into());
            self.run(async move { Ok(events.delete_many(filter).hint(hint).await?) }).await?;
        }
        Ok(())
    }
}
