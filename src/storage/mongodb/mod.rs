//! The store on a MongoDB replica set. Reads and writes use majority concern.

mod archive;
mod changes;
mod document;
mod index;
mod lists;
mod log;
mod open;
mod payload;
mod records;
mod schema;
mod state;
mod values;

use std::{collections::HashSet, time::Duration};

use async_trait::async_trait;
use mongodb::{
    Collection, Database,
    bson::{self, Document, RawDocument, RawDocumentBuf},
    error::{Error, ErrorKind, IndexedWriteError},
    options::{FindOptions, ReadConcern},
};
use tokio::{runtime::Handle, time::timeout};

use super::{
    PageLimit, Result, Store, StoreError,
    state::{IMPORTING, RESTORING},
};
use values::id_of;

const EVENTS: &str = "events";
pub use open::Deployment;

/// The driver has no socket timeout, so we need our own in case a peer stops responding.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(10);
/// An operation that has timed out keeps running until this limit. It is then dropped, along with
/// its connection.
const ABORT_TIMEOUT: Duration = Duration::from_secs(60);
const DUPLICATE_KEY: i32 = 11000;
const UNAUTHORIZED: i32 = 13;
/// The server sends up to 16 MB per batch, but a page uses only 2. So if a collection's recent
/// documents were this large on average, they are requested [`SMALL_BATCH`] at a time.
const LARGE_DOCUMENT: usize = 128 << 10;
const SMALL_BATCH: usize = 4;

pub struct MongoStore {
    database: Database,
    /// Marks this node's commits, so that its change stream can skip them.
    node: bson::oid::ObjectId,
    /// The collections whose recent pages held large documents.
    large: parking_lot::Mutex<HashSet<String>>,
    /// Connections belong to the runtime that opens them, and HTTP workers' runtimes end early.
    runtime: Handle,
}

impl From<Error> for StoreError {
    fn from(error: Error) -> Self {
        let kind = match &*error.kind {
            ErrorKind::Authentication { .. } => Self::Denied,
            ErrorKind::Command(failure) if failure.code == UNAUTHORIZED => Self::Denied,
            _ => Self::Unavailable,
        };
        kind(format!("MongoDB: {}", error.kind))
    }
}

impl From<bson::error::Error> for StoreError {
    fn from(error: bson::error::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

impl MongoStore {
    fn collection(&self, name: &str) -> Collection<RawDocumentBuf> {
        self.database.collection(name)
    }

    /// Runs an operation in a task of its own, since the driver's futures must not be dropped.
    async fn run<T: Send + 'static>(
        &self,
        operation: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let task = self.runtime.spawn(async { timeout(ABORT_TIMEOUT, operation).await });
        match timeout(OPERATION_TIMEOUT, task).await {
            Ok(Ok(Ok(result))) => result,
            Ok(Err(ended)) => Err(StoreError::Unavailable(format!("MongoDB's driver: {ended}"))),
            _ => Err(StoreError::Unavailable(format!(
                "MongoDB gave no answer in {OPERATION_TIMEOUT:?}"
            ))),
        }
    }

    /// Reads documents until the page is full.
    async fn page<T: Send + 'static>(
        &self,
        collection: &str,
        (filter, mut options): (Document, FindOptions),
        limit: usize,
        read: fn(&RawDocument) -> Result<T>,
        size: fn(&T) -> usize,
    ) -> Result<Vec<T>> {
        options.limit = Some(limit as i64);
        let is_projected = options.projection.is_some();
        let mut expects_large = !is_projected && self.large.lock().contains(collection);
        loop {
            options.batch_size = Some(if expects_large { SMALL_BATCH } else { limit + 1 } as u32);
            let (documents, filter, options) =
                (self.collection(collection), filter.clone(), options.clone());
            let page = self.run(async move {
                let mut cursor = documents.find(filter).with_options(options).await?;
                let (mut items, mut limit, mut bytes) = (Vec::new(), PageLimit::new(limit), 0);
                while !limit.is_full() && cursor.advance().await? {
                    let item = read(cursor.current())?;
                    limit.count(size(&item));
                    bytes += size(&item);
                    items.push(item);
                    if expects_large && items.len() > 32 {
                        return Ok(None);
                    }
                }
                Ok(Some((items, bytes)))
            });
            // The documents are small again, and small batches would cost too many round trips.
            let Some((items, bytes)) = page.await? else {
                self.large.lock().remove(collection);
                expects_large = false;
                continue;
            };
            if bytes > items.len() * LARGE_DOCUMENT {
                self.large.lock().insert(collection.into());
            }
            return Ok(items);
        }
    }

    /// The numeric `_id`s of the matching documents.
    async fn ids(
        &self,
        collection: &str,
        (filter, mut options): (Document, FindOptions),
        limit: usize,
    ) -> Result<Vec<u64>> {
        options.projection = Some(bson::doc! { "_id": 1 });
        self.page(collection, (filter, options), limit, id_of, |_| 0).await
    }

    /// Inserts the documents whose `_id` is not there yet.
    async fn add_missing(&self, collection: &str, documents: Vec<RawDocumentBuf>) -> Result<()> {
        if documents.is_empty() {
            return Ok(());
        }
        let collection = self.collection(collection);
        self.run(async move {
            let Err(error) = collection.insert_many(&documents).ordered(false).await else {
                return Ok(());
            };
            for failed in write_errors(&error).ok_or_else(|| error.clone())? {
                let document = Document::try_from(&documents[failed.index])?;
                let same_id = bson::doc! { "_id": document.get("_id") };
                if failed.code != DUPLICATE_KEY || !exists(&collection, same_id).await? {
                    return Err(error.clone().into());
                }
            }
            Ok(())
        })
        .await
    }

    async fn remove(&self, collection: &str, filter: Document) -> Result<u64> {
        let collection = self.collection(collection);
        self.run(async move { Ok(collection.delete_many(filter).await?.deleted_count) }).await
    }
}

/// The documents that an insert failed on, but only if the rest of it is known to be durable.
fn write_errors(error: &Error) -> Option<&[IndexedWriteError]> {
    match &*error.kind {
        ErrorKind::InsertMany(failure) if failure.write_concern_error.is_none() => {
            failure.write_errors.as_deref()
        }
        _ => None,
    }
}

/// Used to find out which unique index a write violated, since the error does not say. Like the
/// index, it also sees writes that are not majority-committed yet.
async fn exists(collection: &Collection<RawDocumentBuf>, filter: Document) -> Result<bool> {
    let find = collection.find_one(filter).projection(bson::doc! { "_id": 1 });
    Ok(find.read_concern(ReadConcern::local()).await?.is_some())
}

#[async_trait]
impl Store for MongoStore {
    fn is_shared(&self) -> bool {
        true
    }

    async fn clear(&self) -> Result<()> {
        for name in [EVENTS, archive::AUDIT, archive::LETTERS, index::SEGMENTS, lists::LISTS] {
            let collection = self.collection(name);
            self.run(async move { Ok(collection.drop().await?) }).await?;
        }
        self.restore_schema().await?;
        let marks = [IMPORTING.key, RESTORING.key];
        self.remove(state::STATE, bson::doc! { "_id": { "$nin": marks.to_vec() } }).await.map(drop)
    }

    /// A majority read misses a write that the primary has and the secondaries lack. So this makes
    /// another write, which is only acknowledged once all earlier ones have a majority too.
    async fn settle(&self) -> Result<()> {
        let leases = self.collection(state::LEASES);
        let touch = bson::doc! { "$inc": { "count": 1_i64 } };
        let barrier = bson::doc! { "_id": "barrier" };
        self.run(async move { Ok(leases.update_one(barrier, touch).upsert(true).await.map(drop)?) })
            .await
    }

    async fn check_writable(&self) -> Result<()> {
        self.settle().await
    }

    /// MongoDB offers no way to.
    async fn scrub(&self) -> Result<()> {
        Ok(())
    }

    async fn missing_schema(&self) -> Result<Vec<String>> {
        self.run(schema::missing(self.database.clone())).await
    }

    async fn restore_schema(&self) -> Result<()> {
        self.run(schema::restore(self.database.clone())).await
    }

    async fn close(&self) {
        self.database.client().clone().shutdown().immediate(true).await;
    }
}
