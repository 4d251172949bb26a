//! Someone changes the store or the broker under the nodes, or points the wrong ones at each other.

use lapin::types::FieldTable;
use mongodb::bson::{Document, doc};
use serde_json::json;

use crate::{
    records::order,
    support::{
        events::*,
        services::Mongo,
        site::{Kind, Ran, Site},
        until,
    },
};

crate::on_both_backends!(
    a_dropped_log_stops_the_node_and_its_next_start,
    a_head_that_has_moved_backwards_is_refused_and_an_export_starts_a_new_log,
    a_dropped_index_is_restored,
);
crate::on_backend!(services:
    a_vhost_belongs_to_one_log,
    a_backup_takes_the_vhost_over_only_once_its_nodes_have_stopped,
    a_collection_that_is_dropped_under_load_is_noticed,
    a_deleted_queue_and_a_removed_binding_are_restored,
    no_fact_is_lost_to_a_removed_binding,
    a_write_block_is_an_outage_and_parks_nothing,
);

const LOST: &[&str] = &["has lost data", "restore a backup", "start a new log"];

/// A site with a store of its own, on the vhost of `site`.
async fn on_the_vhost_of(site: &Site) -> Site {
    let mut other = Site::new(Kind::Services).await;
    other.set("AMQP_URL", &site.environment["AMQP_URL"]);
    other
}

async fn a_vhost_belongs_to_one_log(site: Site) {
    let (mut node, other) = (site.node().await, on_the_vhost_of(&site).await);
    let refusal = ["belongs to another log", "MONGO_DB_NAME", "throughline.store"];
    other.run(&[]).await.expect(78, &refusal);
    node.store(apps(30)).await;
    node.stop().await;
    other.run(&[]).await.expect(78, &refusal);

    for marker in ["throughline.store", "throughline.log"] {
        site.amqp().await.exchange_delete(marker.into(), Default::default()).await.unwrap();
    }
    assert_eq!(other.node().await.store(app("a")).await["seq"], 1);
    site.run(&[]).await.expect(78, &refusal);
}

async fn import(site: &Site, backup: &str) -> Ran {
    site.run(&["import", &site.write("backup.jsonl", backup)]).await
}

async fn a_backup_takes_the_vhost_over_only_once_its_nodes_have_stopped(site: Site) {
    let (mut node, copy) = (site.node().await, on_the_vhost_of(&site).await);
    node.store(app("a")).await;
    let backup = site.run(&["export"]).await.stdout;
    import(&copy, &backup).await.expect(78, &["another copy of this one"]);

    node.stop().await;
    let of_another_log = include_str!("../fixtures/format-1/backup.jsonl");
    import(&copy, of_another_log).await.expect(78, &["belongs to another log"]);
    import(&copy, &backup).await.expect(0, &[]);
    assert_eq!(copy.node().await.store(app("b")).await["seq"], 2);
    site.run(&[]).await.expect(78, &["another copy of this one"]);
}

async fn drop_events(site: &Site) {
    match site.kind {
        Kind::Embedded => site.sqlite().execute_batch("DROP TABLE blocks").unwrap(),
        Kind::Services => site.mongo().await.collection::<Document>("events").drop().await.unwrap(),
    }
}

async fn a_dropped_log_stops_the_node_and_its_next_start(site: Site) {
    let mut node = site.node().await;
    node.store(apps(3)).await;
    node.wait_for_stat("/outboxLag", 0).await;
    drop_events(&site).await;
    assert_eq!(node.exit_code().await, Some(78));
    assert!(LOST.iter().all(|words| node.output().contains(words)));
    site.run(&[]).await.expect(78, LOST);
}

async fn a_collection_that_is_dropped_under_load_is_noticed(site: Site) {
    let mut node = site.node().await;
    node.store(apps(3)).await;
    let client = (*node).clone();
    let load = async {
        loop {
            let request = client.request(reqwest::Method::POST, "/events?wait=true");
            let _ = request.body(app("a").to_string()).send().await;
        }
    };
    let dropped = async {
        drop_events(&site).await;
        node.exit_code().await
    };
    assert_eq!(tokio::select! { code = dropped => code, () = load => None }, Some(78));
    site.run(&[]).await.expect(78, LOST);
}

async fn a_head_that_has_moved_backwards_is_refused_and_an_export_starts_a_new_log(site: Site) {
    let mut node = site.node().await;
    node.store(apps(3)).await;
    node.store(apps(2)).await;
    let log = node.feed("").await.hello["log"].take();
    node.wait_for_stat("/outboxLag", 0).await;
    site.delete_entries(4..=5).await;
    assert_eq!(node.exit_code().await, Some(78));
    site.run(&[]).await.expect(78, &["had reached seq 5, and now ends at 3"]);

    let backup = site.run(&["export"]).await.expect(1, &["the entries after 3"]).stdout;
    let target = Site::new(site.kind).await;
    import(&target, &backup).await.expect(0, &["up to seq 3"]);
    let node = target.node().await;
    assert_ne!(node.feed("").await.hello["log"], log);
    assert_eq!(node.store(app("a")).await["seq"], 4);
    assert_eq!(node.stats().await["eventTypeDistribution"], json!({ "app": 4 }));
}

async fn a_dropped_index_is_restored(site: Site) {
    let (mut node, event) = (site.node().await, app("a"));
    node.store(&event).await;
    node.put("/records/order/1", order(1)).await.expect(200);
    let drop_indexes = async || match site.kind {
        Kind::Embedded => site
            .sqlite()
            .execute_batch(
                "BEGIN IMMEDIATE; DROP INDEX entries_by_record; DROP TABLE id_buckets; COMMIT",
            )
            .unwrap(),
        Kind::Services => {
            site.mongo().await.collection::<Document>("events").drop_indexes().await.unwrap();
        }
    };
    drop_indexes().await;
    node.wait_for_logged("restored what had been dropped", 1).await;
    node.stop().await;
    drop_indexes().await;
    node.revive().await;
    assert_eq!(node.logged("restored what had been dropped").len(), 2);
    assert_eq!(node.store(&event).await["seq"], 1);
    assert_eq!(node.get("/records/order").await.expect(200)["data"][0]["seq"], 2);
}

async fn unbind(site: &Site, queue: &str, exchange: &str, key: &str) {
    let channel = site.amqp().await;
    channel
        .queue_unbind(queue.into(), exchange.into(), key.into(), FieldTable::default())
        .await
        .unwrap();
}

async fn a_deleted_queue_and_a_removed_binding_are_restored(site: Site) {
    let node = site.node().await;
    unbind(&site, "events.work", "events", "events.#").await;
    assert_eq!(
        node.wait_for_logged("is missing, and is restored", 1).await[0]["exchange"],
        "events"
    );
    until("an event to be taken", async || node.post("/events", app("a")).await.status == 202)
        .await;

    site.amqp().await.queue_delete("subscriber.audit".into(), Default::default()).await.unwrap();
    assert_eq!(node.wait_for_logged("restored a queue", 1).await[0]["name"], "subscriber.audit");
    node.put("/records/order/1", order(1)).await.expect(200);
    until("the audit", async || node.pages("/audit?after", "0").await.len() == 1).await;
}

async fn no_fact_is_lost_to_a_removed_binding(site: Site) {
    let node = site.node().await;
    unbind(&site, "subscriber.audit", "facts", "*.changed").await;
    node.put("/records/order/1", order(1)).await.expect(200);
    until("the audit", async || node.pages("/audit?after", "0").await.len() == 1).await;
}

async fn a_write_block_is_an_outage_and_parks_nothing(mut site: Site) {
    let mongo = Mongo::with_users().await;
    site.set("MONGO_URI", mongo.uri_through(mongo.port).replace("root:root", "app:app"));
    let node = site.configure("worker.retry.max_retries = 0").node().await;
    let block = async |blocked: bool| {
        mongo.admin(doc! { "setUserWriteBlockMode": 1, "global": blocked }).await.unwrap();
    };
    block(true).await;
    node.post("/events", apps(3)).await.expect(202);
    node.put("/records/order/1", order(1)).await.problem(503, "repeat");
    node.wait_until_down("store", "blocked").await;

    block(false).await;
    assert_eq!(node.wait_for_stat("/head", 3).await["failedCount"], 0);
    until("the node to be ready", async || node.is_ready().await).await;
}
