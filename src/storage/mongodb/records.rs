//! The records among the documents of `events`.

use std::collections::HashMap;

use async_trait::async_trait;
use mongodb::{
    bson::{Document, RawDocument, doc},
    options::{FindOptions, Hint},
};

use super::{EVENTS, MongoStore, document, values::id_of};
use crate::{
    event::{Entry, RecordKey, Seq},
    storage::{RecordStore, Result, Versions},
};

/// The records that one delete or update names.
const CHUNK: usize = 200;

/// The condition that selects these versions, and the index that serves it.
fn among(versions: Versions) -> (Document, Hint) {
    match versions {
        Versions::All => (doc! {}, Hint::Name("record".into())),
        Versions::Unmarked => {
            (doc! { "record.deleted": null }, Hint::Name("record_deleted".into()))
        }
    }
}

fn versions_of(key: &RecordKey, through: Seq, versions: Versions) -> Document {
    let mut filter = among(versions).0;
    filter.extend(
        doc! { "record.kind": &key.kind, "record.id": &key.id, "_id": { "$lte": through as i64 } },
    );
    filter
}

fn any_versions_of(records: &[(RecordKey, Seq)], versions: Versions) -> Document {
    doc! { "$or": Vec::from_iter(records.iter().map(|(key, seq)| versions_of(key, *seq, versions))) }
}

fn newest_first() -> Document {
    doc! { "record.id": 1, "_id": -1 }
}

fn by_record(versions: Versions) -> FindOptions {
    FindOptions::builder().sort(newest_first()).hint(among(versions).1).build()
}

#[async_trait]
impl RecordStore for MongoStore {
    async fn record(&self, key: &RecordKey, through: Seq) -> Result<Option<Entry>> {
        let query = (versions_of(key, through, Versions::All), by_record(Versions::All));
        Ok(self.page(EVENTS, query, 1, document::decode, Entry::size).await?.pop())
    }

    /// MongoDB answers this pipeline with one step in the index for each record, however many
    /// versions it has.
    async fn newest_seqs(
        &self,
        keys: Vec<RecordKey>,
        through: Seq,
    ) -> Result<HashMap<RecordKey, Seq>> {
        let mut by_kind = HashMap::<_, Vec<_>>::new();
        keys.into_iter().for_each(|key| by_kind.entry(key.kind).or_default().push(key.id));
        let events = self.collection(EVENTS);
        self.run(async move {
            let mut seqs = HashMap::new();
            for (kind, ids) in by_kind {
                let pipeline = [
                    doc! { "$match": { "record.kind": &kind, "record.id": { "$in": &ids }, "_id": { "$lte": through as i64 } } },
                    doc! { "$sort": newest_first() },
                    doc! { "$group": { "_id": "$record.id", "seq": { "$first": "$_id" } } },
                ];
                let found = events.aggregate(pipeline).hint(among(Versions::All).1);
                let mut found = found.batch_size(ids.len() as u32 + 1).await?;
                while found.advance().await? {
                    let key = RecordKey { kind: kind.clone(), id: found.current().get_str("_id")?.into() };
                    seqs.insert(key, found.current().get_i64("seq")? as Seq);
                }
            }
            Ok(seqs)
        })
        .await
    }

    async fn record_versions(
        &self,
        kind: &str,
        after: &str,
        through: Seq,
        versions: Versions,
        limit: usize,
    ) -> Result<Vec<(String, Seq)>> {
        let (mut filter, mut options) = (among(versions).0, by_record(versions));
        filter.extend(doc! { "record.kind": kind, "record.id": { "$gt": after }, "_id": { "$lte": through as i64 } });
        options.projection = Some(doc! { "record.id": 1 });
        let read = |found: &RawDocument| {
            Ok((found.get_document("record")?.get_str("id")?.to_owned(), id_of(found)?))
        };
        self.page(EVENTS, (filter, options), limit, read, |_| 0).await
    }

    async fn mark_deleted(&self, versions: Vec<(RecordKey, Seq)>) -> Result<()> {
        for chunk in versions.chunks(CHUNK) {
            let (events, filter) =
                (self.collection(EVENTS), any_versions_of(chunk, Versions::Unmarked));
            let (mark, hint) =
                (doc! { "$set": { "record.deleted": true } }, among(Versions::Unmarked).1);
            self.run(async move { Ok(events.update_many(filter, mark).hint(hint).await?) }).await?;
        }
        Ok(())
    }

    async fn remove_record_versions(&self, versions: Vec<(RecordKey, Seq)>) -> Result<()> {
        for chunk in versions.chunks(CHUNK) {
            let (events, filter) = (self.collection(EVENTS), any_versions_of(chunk, Versions::All));
            let hint = among(Versions::All).1;
            self.run(async move { Ok(events.delete_many(filter).hint(hint).await?) }).await?;
        }
        Ok(())
    }
}
