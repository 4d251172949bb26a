//! The `state` and `leases` collections.

use std::time::Duration;

use async_trait::async_trait;
use mongodb::{
    bson::{Document, RawDocument, doc},
    options::FindOptions,
};
use uuid::Uuid;

use super::MongoStore;
use crate::storage::{LeaseStore, Result, StateStore, StateValue};

const STATE: &str = "state";
/// There is one key for each subscriber, and a few more.
const MOST_KEYS: usize = 100_000;

fn beginning_with(prefix: &str) -> Document {
    doc! { "$gte": prefix, "$lt": format!("{prefix}{}", char::MAX) }
}

#[async_trait]
impl StateStore for MongoStore {
    async fn state(&self, prefix: &str) -> Result<Vec<StateValue>> {
        let filter = doc! { "_id": beginning_with(prefix) };
        let read = |found: &RawDocument| {
            Ok(StateValue {
                key: found.get_str("_id")?.into(),
                version: found.get_i64("version")? as u64,
                value: found.get_str("value")?.into(),
            })
        };
        self.page(STATE, (filter, FindOptions::default()), MOST_KEYS, read, |_| 0).await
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

    async fn remove_state(&self, prefix: &str, version: u64) -> Result<()> {
        let filter = doc! { "_id": beginning_with(prefix), "version": { "$lt": version as i64 } };
        self.remove(STATE, filter).await.map(drop)
    }
}

#[async_trait]
impl LeaseStore for MongoStore {
    async fn lease(&self, node: Uuid, term: Duration) -> Result<bool> {
        let (leases, node) = (self.collection("leases"), node.to_string());
        let free = doc! {
            "_id": "relay",
            "$or": [{ "holder": &node }, { "$expr": { "$lte": ["$expiresAt", "$$NOW"] } }],
        };
        let expires_at = doc! { "$add": ["$$NOW", term.as_millis() as i64] };
        let take = vec![doc! { "$set": { "holder": node, "expiresAt": expires_at } }];
        self.run(async move { Ok(leases.update_one(free, take).await?.matched_count == 1) }).await
    }
}
