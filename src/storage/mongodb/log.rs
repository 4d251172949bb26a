//! The `events` collection, whose `_id` is the seq.

use std::ops::RangeInclusive;

use async_trait::async_trait;
use mongodb::{
    Collection,
    bson::{Document, RawArrayBuf, RawDocumentBuf, doc, raw::cstr, rawdoc},
    error::IndexedWriteError,
    options::FindOptions,
};
use uuid::Uuid;

use super::{
    DUPLICATE_KEY, EVENTS, MongoStore, document, exists,
    values::{any_of, between, by_id},
    write_errors,
};
use crate::{
    event::{Entry, Seq},
    storage::{Clash, Inserted, LogStore, Order, Result, Select, StoreError},
};

/// The errors that are known to be caused by the document. Any other may be caused by the server's
/// state, such as a write block, and must not use up an event's retries.
const DOCUMENT_ERRORS: [i32; 17] = [
    15, 22, 10334, // too deep, not valid BSON, too large
    121,   // fails the collection's validator
    11000, // clashes on a user's unique index
    // A user's index cannot hold it: arrays, geometry, the language of a text, a long key.
    171, 201, 13026, 13027, 13068, 16746, 16755, 16766, 16804, 17261, 17262, 17280,
];

/// Why `document` was not written, or `None` if the document is not the cause.
async fn clash(
    events: &Collection<RawDocumentBuf>,
    document: &RawDocumentBuf,
    error: &IndexedWriteError,
) -> Result<Option<Clash>> {
    if error.code == DUPLICATE_KEY {
        if exists(events, doc! { "_id": document.get_i64("_id")? }).await? {
            return Ok(Some(Clash::Seq));
        }
        if exists(events, doc! { "raw.id": document.get_document("raw")?.get_str("id")? }).await? {
            return Ok(Some(Clash::Id));
        }
    }
    let refused = || Clash::Refused(format!("MongoDB error {}: {}", error.code, error.message));
    Ok(DOCUMENT_ERRORS.contains(&error.code).then(refused))
}

#[async_trait]
impl LogStore for MongoStore {
    async fn head(&self) -> Result<Seq> {
        Ok(self.ids(EVENTS, (doc! {}, by_id(Order::NewestFirst)), 1).await?.pop().unwrap_or(0))
    }

    async fn insert(&self, entries: &[&Entry]) -> Result<Inserted> {
        let mut documents: Vec<_> = entries.iter().map(|entry| document::encode(entry)).collect();
        let Some(last) = documents.last_mut() else {
            return Ok(Inserted { count: 0, stopped_by: None });
        };
        last.append(cstr!("committer"), self.node);
        let events = self.collection(EVENTS);
        self.run(async move {
            let Err(error) = events.insert_many(&documents).await else {
                return Ok(Inserted { count: documents.len(), stopped_by: None });
            };
            if let Some(first) = write_errors(&error).and_then(<[_]>::first)
                && let Some(clash) = clash(&events, &documents[first.index], first).await?
            {
                return Ok(Inserted { count: first.index, stopped_by: Some(clash) });
            }
            Err(error.into())
        })
        .await
    }

    async fn put_back(&self, mut entries: Vec<Entry>) -> Result<()> {
        let seqs = doc! { "_id": any_of(entries.iter().map(Entry::seq).collect()) };
        let taken =
            self.ids(EVENTS, (seqs, by_id(Order::OldestFirst)), entries.len().max(1)).await?;
        entries.retain(|entry| taken.binary_search(&entry.seq()).is_err());
        loop {
            let Inserted { count, stopped_by } = self.insert(&Vec::from_iter(&entries)).await?;
            entries.drain(..count);
            match (entries.first_mut(), stopped_by) {
                (None, _) | (_, None) => return Ok(()),
                (_, Some(Clash::Seq)) => drop(entries.remove(0)),
                // A later event has used the id again since, and the collection takes each id once.
                (Some(entry), Some(Clash::Id)) => {
                    entry.raw.id = Uuid::new_v5(&entry.raw.id, &entry.seq().to_be_bytes());
                }
                (_, Some(Clash::Refused(cause))) => return Err(StoreError::Denied(cause)),
            }
        }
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

    async fn replace(&self, entries: Vec<Entry>) -> Result<()> {
        let replacement = |entry: &Entry| rawdoc! { "q": { "_id": entry.seq() as i64 }, "u": document::encode(entry) };
        let updates: RawArrayBuf = entries.iter().map(replacement).collect();
        // The driver has no call for many updates at once that MongoDB 7 understands.
        let command = rawdoc! { "update": EVENTS, "updates": updates, "writeConcern": { "w": "majority", "j": true } };
        let database = self.database.clone();
        let reply = self
            .run(async move { Ok(database.run_command(Document::try_from(&command)?).await?) })
            .await?;
        match reply.get("writeErrors").or(reply.get("writeConcernError")) {
            Some(error) => {
                Err(StoreError::Unavailable(format!("MongoDB did not replace an entry: {error}")))
            }
            None => Ok(()),
        }
    }

    async fn remove_events(&self, range: RangeInclusive<Seq>) -> Result<()> {
        let filter = doc! { "_id": between(range), "record": { "$exists": false } };
        self.remove(EVENTS, filter).await.map(drop)
    }

    async fn remove_entries(&self, seqs: Vec<Seq>) -> Result<()> {
        self.remove(EVENTS, doc! { "_id": any_of(seqs) }).await.map(drop)
    }

    async fn watch(&self, on_commit: &(dyn Fn(Seq) + Send + Sync)) {
        self.follow_changes(on_commit).await;
    }
}
