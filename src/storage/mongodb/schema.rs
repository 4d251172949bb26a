//! Migrations, and the indexes that they create.

use mongodb::{
    Database,
    bson::{Bson, Document, doc},
    error::ErrorKind,
};

use super::{DUPLICATE_KEY, values::damaged};
use crate::{
    runtime::outage::OpenError,
    storage::{Result, StoreError},
};

/// The format's version is the number of these that have been applied. Each is a list of
/// commands that can be run twice, and by two nodes at once.
const MIGRATIONS: [&str; 3] = [
    include_str!("../../../migrations/mongodb/0001_initial.json"),
    include_str!("../../../migrations/mongodb/0002.json"),
    // It changes nothing, but keeps out older releases, which know nothing of retention's holds.
    include_str!("../../../migrations/mongodb/0003.json"),
];
const NO_COLLECTION: i32 = 26;

/// The database's format version. Fails if it is newer than this release supports.
pub(super) async fn format(database: &Database) -> Result<usize, OpenError> {
    let applied = database.collection::<Document>("migrations");
    let newest = applied.find_one(doc! {}).sort(doc! { "_id": -1 }).await?;
    let Some(newest) = newest else { return Ok(0) };
    let format = usize::try_from(newest.get_i32("_id").map_err(damaged)?).map_err(damaged)?;
    if format > MIGRATIONS.len() {
        let place = format!("the MongoDB database {}", database.name());
        return Err(OpenError::newer_format(place, format, MIGRATIONS.len()));
    }
    Ok(format)
}

pub(super) async fn migrate(database: &Database, from: usize) -> Result<(), OpenError> {
    let applied = database.collection::<Document>("migrations");
    for (migration, version) in MIGRATIONS.iter().zip(1..).skip(from) {
        if from > 0 {
            tracing::info!(format = version, "migrating the store, which may read the whole log");
        }
        apply(database, migration).await?;
        let done = doc! { "$currentDate": { "appliedAt": true } };
        applied.update_one(doc! { "_id": version }, done).upsert(true).await?;
    }
    Ok(())
}

pub(super) async fn restore(database: Database) -> Result<()> {
    for migration in MIGRATIONS {
        apply(&database, migration).await?;
    }
    Ok(())
}

async fn apply(database: &Database, migration: &str) -> Result<()> {
    for mut command in serde_json::from_str::<Vec<Document>>(migration)? {
        command.insert("writeConcern", doc! { "w": "majority" });
        let reply = match database.run_command(command).await {
            Err(error) if code(&error) == Some(DUPLICATE_KEY) => {
                return Err(StoreError::Denied(format!(
                    "the index raw_id of `events` was dropped, and an event has been stored twice \
                     since. Delete one of the two that is not the last entry; its seq then reads as \
                     a gap ({})",
                    error.kind
                )));
            }
            reply => reply?,
        };
        if let Some(error) = reply.get("writeErrors").or(reply.get("writeConcernError")) {
            return Err(StoreError::Unavailable(format!("a migration failed: {error}")));
        }
    }
    Ok(())
}

pub(super) async fn missing(database: Database) -> Result<Vec<String>> {
    let mut missing = Vec::new();
    for migration in MIGRATIONS {
        for command in serde_json::from_str::<Vec<Document>>(migration)? {
            let Ok(collection) = command.get_str("createIndexes") else { continue };
            let found = finished_indexes(&database, collection).await?;
            for index in command.get_array("indexes")?.iter().filter_map(Bson::as_document) {
                let name = index.get_str("name")?;
                if !found.iter().any(|found| found == name) {
                    missing.push(format!("index {name} of {collection}"));
                }
            }
        }
    }
    Ok(missing)
}

/// An index enforces nothing while it is being built. With `includeBuildUUIDs`, the server lists
/// such an index without a top-level name, so it is left out.
async fn finished_indexes(database: &Database, collection: &str) -> Result<Vec<String>> {
    let list = doc! { "listIndexes": collection, "includeBuildUUIDs": true };
    let reply = match database.run_command(list).await {
        Err(error) if code(&error) == Some(NO_COLLECTION) => return Ok(Vec::new()),
        reply => reply?,
    };
    let indexes = reply.get_document("cursor")?.get_array("firstBatch")?.iter();
    Ok(indexes
        .filter_map(|index| Some(index.as_document()?.get_str("name").ok()?.into()))
        .collect())
}

fn code(error: &mongodb::error::Error) -> Option<i32> {
    match &*error.kind {
        ErrorKind::Command(failure) => Some(failure.code),
        _ => None,
    }
}
