//! The `audit` and `dead_letters` collections.

use std::ops::RangeInclusive;

use async_trait::async_trait;
use bytes::Bytes;
use mongodb::{
    bson::{Document, RawDocument, doc, raw::cstr, rawdoc},
    options::Hint,
};
use uuid::Uuid;

use super::{
    MongoStore,
    values::{between, binary, by_id, damaged, date, id_of, instant},
};
use crate::{
    event::{
        Seq,
        json::{self, Json},
    },
    storage::{AuditLine, AuditStore, DeadLetter, DeadLetterStore, LetterQuery, Order, Result},
};

pub(super) const AUDIT: &str = "audit";
pub(super) const LETTERS: &str = "dead_letters";

#[async_trait]
impl AuditStore for MongoStore {
    async fn add_audit(&self, lines: Vec<AuditLine>) -> Result<()> {
        let documents = lines.iter().map(|line| {
            let mut document = rawdoc! { "_id": line.seq as i64, "fact": line.text() };
            if let Some(added_at) = line.added_at {
                document.append(cstr!("addedAt"), date(added_at));
            }
            document
        });
        self.add_missing(AUDIT, documents.collect()).await
    }

    async fn audit(
        &self,
        range: RangeInclusive<Seq>,
        order: Order,
        limit: usize,
    ) -> Result<Vec<AuditLine>> {
        let query = (doc! { "_id": between(range) }, by_id(order));
        let read = |found: &RawDocument| {
            Ok(AuditLine {
                seq: id_of(found)?,
                fact: Json::parse(found.get_str("fact")?.into())?,
                added_at: found.get_datetime("addedAt").ok().map(instant).transpose()?,
            })
        };
        self.page(AUDIT, query, limit, read, |line| line.text().len()).await
    }

    async fn remove_audit_lines(&self, seqs: Vec<Seq>) -> Result<()> {
        self.remove(AUDIT, doc! { "_id": super::values::any_of(seqs) }).await.map(drop)
    }

    async fn remove_audit(&self, range: RangeInclusive<Seq>) -> Result<()> {
        self.remove(AUDIT, doc! { "_id": between(range) }).await.map(drop)
    }
}

fn filter(query: &LetterQuery) -> Document {
    let conditions = [
        ("_id", "$eq", query.id.map(String::from)),
        ("_id", "$gt", query.after.map(String::from)),
        ("_id", "$lt", query.before.map(String::from)),
        ("queue", "$eq", query.queue.clone()),
        ("reason", "$eq", query.reason.clone()),
    ];
    let given = conditions
        .into_iter()
        .filter_map(|(field, operator, value)| Some(doc! { field: { operator: value? } }));
    doc! { "$and": given.chain([doc! {}]).collect::<Vec<_>>() }
}

fn letter(found: &RawDocument) -> Result<DeadLetter> {
    Ok(DeadLetter {
        id: found.get_str("_id")?.parse().map_err(damaged)?,
        queue: found.get_str("queue")?.into(),
        reason: found.get_str("reason")?.into(),
        error: found.get_str("error")?.into(),
        attempts: found.get_i64("attempts")?.try_into().map_err(damaged)?,
        parked_at: instant(found.get_datetime("parkedAt")?)?,
        headers: serde_json::from_str(found.get_str("headers")?)?,
        body: Bytes::copy_from_slice(found.get_binary("body")?.bytes),
    })
}

#[async_trait]
impl DeadLetterStore for MongoStore {
    async fn add_letters(&self, letters: Vec<DeadLetter>) -> Result<()> {
        let documents = letters.into_iter().map(|letter| {
            rawdoc! {
                "_id": letter.id.to_string(),
                "queue": letter.queue,
                "reason": letter.reason,
                "error": letter.error,
                "attempts": i64::from(letter.attempts),
                "parkedAt": date(letter.parked_at),
                "headers": json::to_string(&letter.headers),
                "body": binary(&letter.body),
            }
        });
        self.add_missing(LETTERS, documents.collect()).await
    }

    async fn letters(
        &self,
        query: &LetterQuery,
        order: Order,
        limit: usize,
    ) -> Result<Vec<DeadLetter>> {
        self.page(LETTERS, (filter(query), by_id(order)), limit, letter, DeadLetter::size).await
    }

    async fn letter_ids(&self, query: &LetterQuery, limit: usize) -> Result<Vec<Uuid>> {
        let mut options = by_id(Order::OldestFirst);
        options.projection = Some(doc! { "_id": 1 });
        let id = |found: &RawDocument| found.get_str("_id")?.parse().map_err(damaged);
        self.page(LETTERS, (filter(query), options), limit, id, |_| 0).await
    }

    async fn remove_letters(&self, ids: Vec<Uuid>) -> Result<u64> {
        let ids: Vec<String> = ids.into_iter().map(String::from).collect();
        self.remove(LETTERS, doc! { "_id": { "$in": ids } }).await
    }

    async fn count_letters(&self, query: &LetterQuery) -> Result<u64> {
        let filter = filter(query);
        let (letters, hint) = (self.collection(LETTERS), Hint::Name("_id_".into()));
        self.run(async move { Ok(letters.count_documents(filter).hint(hint).await?) }).await
    }
}
