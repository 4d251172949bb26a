//! The store and the broker with nothing of Throughline around them, as the measure of all else.

use std::{sync::Arc, time::Duration};

use lapin::{
    BasicProperties,
    options::QueueDeclareOptions,
    types::{AMQPValue, FieldTable},
};
use mongodb::{
    Collection, IndexModel,
    bson::{RawDocumentBuf, doc, rawdoc, serialize_to_raw_document_buf},
    options::{CollectionOptions, IndexOptions, ReadConcern, WriteConcern},
};
use throughline::storage::{
    LogStore,
    sqlite::{SqliteStore, database::Database},
};
use tokio::time::Instant;

use crate::{
    report::quantile,
    support::site::{Kind, Site},
    traffic::{Mix, event},
};

/// A table or collection of events alone, with one unique index, on their ids.
enum Table {
    Sqlite(rusqlite::Connection, Vec<(u64, uuid::Uuid, String)>),
    Mongo(Collection<RawDocumentBuf>, Vec<RawDocumentBuf>),
}

impl Table {
    /// The events are encoded ahead, outside of the time that is measured.
    async fn new(site: &Site, count: u64) -> Self {
        let events = (1..=count)
            .map(|seq| (seq, event(Mix::BuiltIn, seq)))
            .map(|(seq, (id, text))| (seq, id, text));
        if site.kind == Kind::Embedded {
            let connection = rusqlite::Connection::open(site.path("bare.db")).unwrap();
            connection.execute_batch(&Database::writer_settings()).unwrap();
            connection.execute_batch("CREATE TABLE bare (seq INTEGER PRIMARY KEY, id BLOB UNIQUE, event TEXT); CREATE TABLE queue (body)").unwrap();
            return Self::Sqlite(connection, events.collect());
        }
        let majority = CollectionOptions::builder().write_concern(WriteConcern::majority()).build();
        let collection = site.mongo().await.collection_with_options("bare", majority);
        let unique = IndexOptions::builder().unique(true).build();
        collection
            .create_index(IndexModel::builder().keys(doc! { "raw.id": 1 }).options(unique).build())
            .await
            .unwrap();
        let native = |text: &str| {
            serialize_to_raw_document_buf(&serde_json::from_str::<serde_json::Value>(text).unwrap())
                .unwrap()
        };
        Self::Mongo(
            collection,
            events
                .map(|(seq, _, text)| rawdoc! { "_id": seq as i64, "raw": native(&text) })
                .collect(),
        )
    }

    async fn insert(&mut self, range: std::ops::Range<usize>) {
        match self {
            Self::Mongo(collection, documents) => {
                drop(collection.insert_many(&documents[range]).await.unwrap())
            }
            Self::Sqlite(connection, rows) => {
                let transaction = connection.transaction().unwrap();
                let mut insert =
                    transaction.prepare_cached("INSERT INTO bare VALUES (?, ?, ?)").unwrap();
                for (seq, id, text) in &rows[range] {
                    insert.execute((seq, id.as_bytes(), text)).unwrap();
                }
                drop(insert);
                transaction.commit().unwrap();
            }
        }
    }
}

/// Durable inserts per second, 1,000 at a time.
pub async fn ceiling(kind: Kind, count: u64) -> f64 {
    let site = Site::new(kind).await;
    let mut table = Table::new(&site, count).await;
    let started = Instant::now();
    for first in (0..count as usize).step_by(1000) {
        table.insert(first..first + 1000).await;
    }
    count as f64 / started.elapsed().as_secs_f64()
}

/// The median milliseconds of one durable publish plus those of one durable insert, at 200 a second.
pub async fn publish_and_insert(kind: Kind) -> f64 {
    const COUNT: usize = 400;
    let site = Site::new(kind).await;
    let (mut table, body) = (Table::new(&site, COUNT as u64).await, event(Mix::BuiltIn, 1).1);
    let channel = if kind == Kind::Services { Some(site.amqp().await) } else { None };
    if let Some(channel) = &channel {
        let mut quorum = FieldTable::default();
        quorum.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
        channel.queue_declare("bare".into(), QueueDeclareOptions::durable(), quorum).await.unwrap();
    }
    let (mut publishes, mut inserts) = (Vec::new(), Vec::new());
    let mut ticks = tokio::time::interval(Duration::from_millis(5));
    for n in 0..COUNT {
        ticks.tick().await;
        let started = Instant::now();
        if let Some(channel) = &channel {
            let persistent = BasicProperties::default().with_delivery_mode(2);
            let publish = channel.basic_publish(
                "".into(),
                "bare".into(),
                Default::default(),
                body.as_bytes(),
                persistent,
            );
            assert!(publish.await.unwrap().await.unwrap().is_ack());
        } else if let Table::Sqlite(connection, _) = &table {
            connection
                .prepare_cached("INSERT INTO queue VALUES (?)")
                .unwrap()
                .execute([&body])
                .unwrap();
        }
        let published = Instant::now();
        table.insert(n..n + 1).await;
        publishes.push((published - started).as_secs_f64());
        inserts.push(published.elapsed().as_secs_f64());
    }
    1000.0 * (quantile(&mut publishes, 0.5) + quantile(&mut inserts, 0.5))
}

/// Entries per second of reading a node's whole log in order, as bytes, with nothing decoded.
pub async fn range_read(site: &Site, count: u64) -> f64 {
    let (started, mut read) = (Instant::now(), 0);
    if site.kind == Kind::Embedded {
        let store = SqliteStore::new(
            Arc::new(Database::snapshot(&site.path("data")).unwrap()),
            &Default::default(),
        );
        while read < count {
            read += store.read_json(read + 1..=count, 2048).await.unwrap().len() as u64;
        }
    } else {
        let events = site.mongo().await.collection::<RawDocumentBuf>("events");
        let mut cursor = events
            .find(doc! {})
            .sort(doc! { "_id": 1 })
            .read_concern(ReadConcern::majority())
            .await
            .unwrap();
        while cursor.advance().await.unwrap() {
            read += 1;
        }
    }
    assert_eq!(read, count);
    count as f64 / started.elapsed().as_secs_f64()
}
