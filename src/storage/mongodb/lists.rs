//! The `subscriber_lists` collection. An `_id` is `KIND:SUBSCRIBER:POSITION`, and sorts as those do.

use std::ops::RangeInclusive;

use async_trait::async_trait;
use mongodb::bson::{Document, RawDocument, doc, rawdoc};
use uuid::Uuid;

use super::{
    MongoStore,
    state::with_prefix,
    values::{by_id, damaged},
};
use crate::storage::{
    Order, Result,
    lists::{ALL_POSITIONS, Admission, List, ListItem, ListKind, ListStore},
};

pub(super) const LISTS: &str = "subscriber_lists";

fn id(list: List, position: u64) -> String {
    format!("{}:{}:{position:019}", list.kind.as_str(), list.subscriber)
}

fn within(list: List, positions: RangeInclusive<u64>) -> Document {
    doc! { "_id": { "$gte": id(list, *positions.start()), "$lte": id(list, *positions.end()) } }
}

/// The subscriber and the position.
fn parse_id(found: &RawDocument) -> Result<(Uuid, u64)> {
    let [_, subscriber, position] = found.get_str("_id")?.split(':').collect::<Vec<_>>()[..] else {
        return Err(damaged("an item of a subscriber's list has a wrong id"));
    };
    Ok((subscriber.parse().map_err(damaged)?, position.parse().map_err(damaged)?))
}

#[async_trait]
impl ListStore for MongoStore {
    async fn add_items(&self, items: Vec<ListItem>, _: Admission) -> Result<()> {
        let documents = items
            .into_iter()
            .map(|item| rawdoc! { "_id": id(item.list, item.position), "body": item.body });
        self.add_missing(LISTS, documents.collect()).await
    }

    async fn items(
        &self,
        list: List,
        positions: RangeInclusive<u64>,
        order: Order,
        limit: usize,
    ) -> Result<Vec<ListItem>> {
        let read =
            |found: &RawDocument| Ok((parse_id(found)?.1, found.get_str("body")?.to_owned()));
        let query = (within(list, positions), by_id(order));
        let page = self.page(LISTS, query, limit, read, |(_, body)| body.len()).await?;
        Ok(page.into_iter().map(|(position, body)| ListItem { list, position, body }).collect())
    }

    async fn positions(
        &self,
        list: List,
        range: RangeInclusive<u64>,
        limit: usize,
    ) -> Result<Vec<u64>> {
        let mut options = by_id(Order::OldestFirst);
        options.projection = Some(doc! { "_id": 1 });
        let position = |found: &RawDocument| Ok(parse_id(found)?.1);
        self.page(LISTS, (within(list, range), options), limit, position, |_| 0).await
    }

    async fn remove_items(&self, list: List, positions: Vec<u64>) -> Result<()> {
        let ids: Vec<String> = positions.into_iter().map(|position| id(list, position)).collect();
        self.remove(LISTS, doc! { "_id": { "$in": ids } }).await.map(drop)
    }

    async fn count_items(&self, list: List) -> Result<u64> {
        let lists = self.collection(LISTS);
        self.run(async move { Ok(lists.count_documents(within(list, ALL_POSITIONS)).await?) }).await
    }

    /// Skips from each subscriber's items to the next one's, since a list may hold millions.
    async fn list_owners(&self, kind: ListKind) -> Result<Vec<Uuid>> {
        let (mut owners, mut ids) = (Vec::new(), with_prefix(&format!("{}:", kind.as_str())));
        loop {
            let mut options = by_id(Order::OldestFirst);
            options.projection = Some(doc! { "_id": 1 });
            let next = self.page(LISTS, (doc! { "_id": &ids }, options), 1, parse_id, |_| 0);
            let Some((owner, _)) = next.await?.pop() else { return Ok(owners) };
            ids.insert("$gt", id(kind.of(owner), *ALL_POSITIONS.end()));
            owners.push(owner);
        }
    }
}
