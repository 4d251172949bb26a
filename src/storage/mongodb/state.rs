//! The `state` and `leases` collections.

use std::time::Duration;

use async_trait::async_trait;
use mongodb::{
    bson::{Document, RawDocument, doc},
    options::{FindOptions, ReturnDocument},
};
use uuid::Uuid;

use super::MongoStore;
use crate::storage::{LeaseStore, Result, SaveOutcome, StateStore, StateValue};

pub(super) const STATE: &str = "state";
pub(super) const LEASES: &str = "leases";
/// There is one key per subscriber, and a few more.
const MAX_KEYS: usize = 100_000;

pub(super) fn with_prefix(prefix: &str) -> Document {
    doc! { "$gte": prefix, "$lt": format!("{prefix}{}", char::MAX) }
}

fn state_value(found: &RawDocument) -> Result<StateValue> {
    Ok(StateValue {
        key: found.get_str("_id")?.into(),
        version: found.get_i64("version")? as u64,
        value: found.get_str("value")?.into(),
    })
}

#[async_trait]
impl StateStore for MongoStore {
    async fn state(&self, prefix: &str) -> Result<Vec<StateValue>> {
        let filter = doc! { "_id": with_prefix(prefix) };
        self.page(STATE, (filter, FindOptions::default()), MAX_KEYS, state_value, |_| 0).await
    }

    async fn state_versions(&self, prefix: &str) -> Result<Vec<(String, u64)>> {
        let options = FindOptions::builder().projection(doc! { "version": 1 }).build();
        let read = |found: &RawDocument| {
            Ok((found.get_str("_id")?.into(), found.get_i64("version")? as u64))
        };
        self.page(STATE, (doc! { "_id": with_prefix(prefix) }, options), MAX_KEYS, read, |_| 0)
            .await
    }

    async fn state_value(&self, key: &str) -> Result<Option<StateValue>> {
        let query = (doc! { "_id": key }, FindOptions::default());
        Ok(self.page(STATE, query, 1, state_value, |_| 0).await?.pop())
    }

    async fn advance_state(&self, state: StateValue) -> Result<()> {
        let (collection, version) = (self.collection(STATE), state.version as i64);
        let newer = doc! { "_id": &state.key, "version": version, "value": state.value };
        let is_older = doc! { "$lt": [{ "$ifNull": ["$version", -1] }, version] };
        let update =
            doc! { "$replaceWith": { "$cond": [is_older, { "$literal": newer }, "$$ROOT"] } };
        self.run(async move {
            collection.update_one(doc! { "_id": state.key }, vec![update]).upsert(true).await?;
            Ok(())
        })
        .await
    }

    async fn compare_and_set_state(
        &self,
        expected: Option<u64>,
        state: StateValue,
    ) -> Result<SaveOutcome> {
        let collection = self.collection(STATE);
        let fields = doc! { "version": state.version as i64, "value": state.value };
        self.run(async move {
            let Some(expected) = expected else {
                let insert = doc! { "$setOnInsert": fields };
                let update = collection.update_one(doc! { "_id": state.key }, insert).upsert(true);
                return Ok(SaveOutcome::of_changed_rows(
                    update.await?.upserted_id.is_some().into(),
                ));
            };
            let unchanged = doc! { "_id": state.key, "version": expected as i64 };
            let updated = collection.update_one(unchanged, doc! { "$set": fields }).await?;
            Ok(SaveOutcome::of_changed_rows(updated.matched_count))
        })
        .await
    }

    async fn delete_state(&self, key: &str) -> Result<()> {
        self.remove(STATE, doc! { "_id": key }).await.map(drop)
    }

    async fn delete_state_below(&self, prefix: &str, version: u64) -> Result<()> {
        let filter = doc! { "_id": with_prefix(prefix), "version": { "$lt": version as i64 } };
        self.remove(STATE, filter).await.map(drop)
    }
}

#[async_trait]
impl LeaseStore for MongoStore {
    async fn lease(&self, name: &str, holder: Uuid, term: Duration) -> Result<bool> {
        let (leases, holder) = (self.collection(LEASES), holder.to_string());
        // A new lease has no expiry, and a missing field compares as less than every date.
        let is_free = doc! {
            "$or": [{ "$eq": ["$holder", &holder] }, { "$lte": ["$expiresAt", "$$NOW"] }],
        };
        let expires_at = doc! { "$add": ["$$NOW", term.as_millis() as i64] };
        let taken = doc! { "_id": "$_id", "holder": &holder, "expiresAt": expires_at };
        let take = vec![doc! { "$replaceWith": { "$cond": [is_free, taken, "$$ROOT"] } }];
        let filter = doc! { "_id": name };
        self.run(async move {
            let update = leases.find_one_and_update(filter, take).upsert(true);
            let lease = update.return_document(ReturnDocument::After).await?;
            Ok(lease.is_some_and(|lease| lease.get_str("holder").is_ok_and(|now| now == holder)))
        })
        .await
    }

    async fn delete_lease(&self, name: &str) -> Result<()> {
        self.remove(LEASES, doc! { "_id": name }).await.map(drop)
    }
}
