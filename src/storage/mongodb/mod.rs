//! The store on a MongoDB replica set. Every read and write is at majority.

mod archive;
mod changes;
mod document;
mod index;
mod log;
mod open;
mod payload;
mod schema;
mod state;

use std::{collections::HashSet, time::Duration};

use async_trait::async_trait;
use mongodb::{
    Collection, Database,
    bson::{self, Document, RawDocument, RawDocumentBuf},
    error::{Error, ErrorKind, IndexedWriteError},
    options::FindOptions,
};
use tokio::{
    runtime::Handle,
    time::{Instant, timeout},
};

use super::{Order, PageLimit, Result, Store, StoreError};

/// The driver has no socket timeout, so a silent peer needs a deadline of ours.
const DEADLINE: Duration = Duration::from_secs(10);
/// When an operation that nobody waits for any more is given up, with its connection.
const ABANDON: Duration = Duration::from_secs(60);
const DUPLICATE_KEY: i32 = 11000;
const UNAUTHORIZED: i32 = 13;
/// The server sends up to 16 MB in a batch, and a page uses 2. So where documents have lately been
/// this large on average, it is asked for [`SMALL_BATCH`] at a time.
const LARGE_DOCUMENT: usize = 128 << 10;
const SMALL_BATCH: usize = 4;

pub struct MongoStore {
    database: Database,
    /// Marks this node's commits, so that its change stream can pass over them.
    node: bson::oid::ObjectId,
    /// Until when the change stream rests.
    busy_until: parking_lot::Mutex<Instant>,
    /// The collections whose last page was of large documents.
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
        match timeout(DEADLINE, self.runtime.spawn(async { timeout(ABANDON, operation).await }))
            .await
        {
            Ok(Ok(Ok(result))) => result,
            Ok(Err(ended)) => Err(StoreError::Unavailable(format!("MongoDB's driver: {ended}"))),
            _ => Err(StoreError::Unavailable(format!("MongoDB gave no answer in {DEADLINE:?}"))),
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
            // They are small again, and would take a round trip for every few.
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
        let collection = self.collection(collection);
        self.run(async move {
            if !documents.is_empty()
                && let Err(error) = collection.insert_many(documents).ordered(false).await
                && !write_errors(&error).is_some_and(|all| all.iter().all(clashes_on_id))
            {
                return Err(error.into());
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

fn by_id(order: Order) -> FindOptions {
    let direction = if order == Order::OldestFirst { 1 } else { -1 };
    FindOptions::builder().sort(bson::doc! { "_id": direction }).build()
}

fn between(range: std::ops::RangeInclusive<u64>) -> Document {
    bson::doc! { "$gte": *range.start() as i64, "$lte": *range.end() as i64 }
}

fn any_of(numbers: Vec<u64>) -> Document {
    bson::doc! { "$in": numbers.into_iter().map(|number| number as i64).collect::<Vec<_>>() }
}

fn id_of(document: &RawDocument) -> Result<u64> {
    Ok(document.get_i64("_id")? as u64)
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

/// The unique index that a write clashed on. Only the message names it, before any user's text.
fn clashing_index(error: &IndexedWriteError) -> Option<&str> {
    let (_, rest) = error.message.split_once(" index: ").filter(|_| error.code == DUPLICATE_KEY)?;
    rest.split(' ').next()
}

fn clashes_on_id(error: &IndexedWriteError) -> bool {
    clashing_index(error) == Some("_id_")
}

#[async_trait]
impl Store for MongoStore {
    /// A read at majority misses a write that the primary has and the secondaries lack. Any later
    /// write is only acknowledged once that one has a majority too.
    async fn settle(&self) -> Result<()> {
        let leases = self.collection("leases");
        let touch = bson::doc! { "$inc": { "count": 1_i64 } };
        let barrier = bson::doc! { "_id": "barrier" };
        self.run(async move { Ok(leases.update_one(barrier, touch).upsert(true).await.map(drop)?) })
            .await
    }

    async fn check_writable(&self) -> Result<()> {
        self.settle().await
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
