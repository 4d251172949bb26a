//! Records: a value and its fact are one entry.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{
    client::{Client, Reply},
    events::*,
    site::{Kind, Site},
    until,
};

crate::on_both_backends!(
    a_record_is_written_read_and_replaced_by_a_tombstone,
    a_write_that_is_refused_or_changes_nothing_leaves_no_fact,
    a_listing_pages_by_id_past_tombstones_old_versions_and_large_values,
    writes_that_share_a_commit_are_each_exact,
    a_listing_is_as_of_its_seq_while_deletions_are_marked,
);
crate::on_backend!(services: of_two_racing_if_match_writes_on_two_nodes_exactly_one_wins, a_record_is_written_while_another_node_appends_without_pause);

pub fn order(quantity: u64) -> Value {
    json!({ "quantity": quantity })
}

async fn put_if(node: &Client, header: (&str, &str), quantity: u64) -> Reply {
    node.call(Method::PUT, "/records/order/1", &[header], order(quantity).to_string()).await
}

async fn a_record_is_written_read_and_replaced_by_a_tombstone(site: Site) {
    let node = site.node().await;
    let (path, id) = ("/records/order/a%2Fb%20%C3%A9$.%25", "a/b é$.%");
    let record = json!({ "kind": "order", "id": id, "value": order(2), "seq": 1 });
    for reply in [node.put(path, order(2)).await, node.get(path).await] {
        assert_eq!(reply.header("etag"), "\"1\"");
        assert_eq!(reply.expect(200), record);
    }
    assert_eq!(node.call(Method::GET, path, &[("if-none-match", "\"1\"")], "").await.status, 304);
    assert_eq!(
        node.delete(path).await.expect(200),
        with(with(record, "value", Value::Null), "seq", 2)
    );
    node.get(path).await.problem(404, "no such record");

    let log = node.log().await;
    assert_eq!(column(&log, "/raw/payload/value"), json!([order(2), null]));
    let told =
        json!([log[1]["raw"]["type"], log[1]["processed"]["tags"], log[1]["processed"]["subject"]]);
    assert_eq!(told, json!(["record", ["record", "order"], format!("order/{id}")]));
}

async fn a_write_that_is_refused_or_changes_nothing_leaves_no_fact(site: Site) {
    let node = site.node().await;
    put_if(&node, ("if-match", "*"), 1).await.problem(412, "If-Match");
    put_if(&node, ("if-none-match", "*"), 1).await.expect(200);

    put_if(&node, ("if-none-match", "*"), 2).await.problem(412, "If-None-Match");
    put_if(&node, ("if-match", "\"7\""), 2).await.problem(412, "read it again");
    put_if(&node, ("if-match", "one"), 2).await.problem(400, "ETag");
    node.call(Method::DELETE, "/records/order/1", &[("if-match", "\"7\"")], "")
        .await
        .problem(412, "If-Match");
    node.put("/records/invoice/1", order(1)).await.problem(404, "[records.\"invoice\"]");
    node.put("/records/order/1", order(0))
        .await
        .problem(422, "/quantity must be a whole number of at least 1");
    node.put("/records/order/1", "null").await.problem(422, "DELETE");
    node.put("/records/order/1", "{").await.problem(400, "not JSON");
    node.put("/records/order/%FF", order(1)).await.problem(400, "UTF-8");
    node.delete("/records/order/2").await.problem(404, "no such record");
    assert_eq!(node.put("/records/order/1", r#"{ "quantity": 1.0 }"#).await.expect(200)["seq"], 1);

    assert_eq!(put_if(&node, ("if-match", "\"9\", \"1\""), 2).await.expect(200)["seq"], 2);
    assert_eq!(put_if(&node, ("if-match", "2"), 3).await.expect(200)["seq"], 3);
    // Decoded twice, this would be the id "%".
    assert_eq!(node.put("/records/order/%%32%35", order(1)).await.expect(200)["id"], "%25");
}

async fn a_listing_pages_by_id_past_tombstones_old_versions_and_large_values(mut site: Site) {
    let node = site.configure("records.other = {}").node().await;
    node.put("/records/other/c", "1").await.expect(200);
    for id in ["h", "g", "f", "e", "d", "b", "a"] {
        node.put(&format!("/records/order/{id}"), with(order(1), "note", "x".repeat(700_000)))
            .await
            .expect(200);
    }
    for quantity in 1..=220 {
        node.put("/records/order/c", order(quantity)).await.expect(200);
    }
    for id in ["b", "h"] {
        node.delete(&format!("/records/order/{id}")).await.expect(200);
    }
    for limit in [1, 2, 100] {
        let first = node.get(&format!("/records/order?limit={limit}")).await.expect(200);
        assert_eq!(
            (&first["seq"], &first["log"]),
            (&json!(230), &node.feed("").await.hello["log"])
        );
        let rest = node
            .pages(&format!("/records/order?limit={limit}&after"), first["next"].as_str().unwrap())
            .await;
        let all = [items(&first["data"]), &rest].concat();
        assert_eq!(column(&all, "/id"), json!(["a", "c", "d", "e", "f", "g"]));
        assert_eq!(all[1]["value"], order(220));
    }
}

async fn of_two_racing_if_match_writes_on_two_nodes_exactly_one_wins(site: Site) {
    let nodes = join_all([site.node(), site.node()]).await;
    let mut etag = nodes[0].put("/records/order/1", order(1)).await.header("etag").to_owned();
    for round in 1..=40 {
        let writes = nodes
            .iter()
            .zip(0..)
            .map(|(node, n)| put_if(node, ("if-match", &etag), 10 * round + n));
        let (mut replies, _) = tokio::join!(join_all(writes), nodes[0].post("/events", apps(20)));
        replies.sort_by_key(|reply| reply.status);
        assert_eq!([replies[0].status, replies[1].status], [200, 412]);
        assert_eq!(nodes[1].get("/records/order/1").await.json, replies[0].json);
        etag = replies[0].header("etag").into();
    }
    nodes[1].wait_for_stat("/eventTypeDistribution", json!({ "record": 41, "app": 800 })).await;
}

async fn a_record_is_written_while_another_node_appends_without_pause(site: Site) {
    let (node, other) = (site.node().await, site.backend().await);
    let appending = async {
        loop {
            crate::contract::append(&other, items(&apps(20))).await;
        }
    };
    let writing = async {
        for quantity in 1..=20 {
            node.put("/records/order/1", order(quantity)).await.expect(200);
        }
    };
    tokio::select! { () = writing => {}, () = appending => {} }
}

/// Each writer adds one to a counter, again and again, beside writes that change nothing.
async fn writes_that_share_a_commit_are_each_exact(site: Site) {
    const COUNTERS: u64 = 8;
    let mut nodes = vec![site.node().await];
    if site.kind == Kind::Services {
        nodes.push(site.node().await);
    }
    let path = |n: u64| format!("/records/order/{}", n % COUNTERS);
    join_all((0..COUNTERS).map(async |n| nodes[0].put(&path(n), order(1)).await.expect(200))).await;
    let writers =
        (0..4 * COUNTERS).zip(nodes.iter().flat_map(|node| [node; COUNTERS as usize]).cycle());
    join_all(writers.map(async |(n, node)| {
        let mut added = 0;
        while added < 5 {
            node.delete(&format!("/records/order/absent-{n}")).await.problem(404, "no such record");
            let read = node.get(&path(n)).await;
            let next = order(read.json["value"]["quantity"].as_u64().unwrap() + 1).to_string();
            let status = node
                .call(Method::PUT, &path(n), &[("if-match", read.header("etag"))], next)
                .await
                .status;
            assert!([200, 412].contains(&status), "{status}");
            added += u64::from(status == 200);
        }
    }))
    .await;
    let listed = nodes[0].get("/records/order").await.expect(200);
    assert_eq!(
        column(items(&listed["data"]), "/value/quantity"),
        json!(vec![21; COUNTERS as usize])
    );
    assert_eq!(listed["seq"], 21 * COUNTERS);
}

async fn a_listing_is_as_of_its_seq_while_deletions_are_marked(site: Site) {
    let (node, mut random) = (site.node().await, fastrand::Rng::with_seed(1));
    let (mut live, mut versions) = (BTreeMap::new(), BTreeMap::<_, u64>::new());
    let mut deleted_versions = 0;
    for round in 1..=3 {
        for _ in 0..60 {
            let id = random.lowercase().to_string();
            let path = format!("/records/order/{id}");
            *versions.entry(id.clone()).or_default() += 1;
            if live.remove(&id).is_some() && random.bool() {
                node.delete(&path).await.expect(200);
                deleted_versions += versions.remove(&id).unwrap();
            } else {
                live.insert(id, node.put(&path, order(random.u64(1..1 << 40))).await.expect(200));
            }
        }
        until("the marks", async || {
            let is_done = site.marked_record_versions().await == deleted_versions;
            let page = node.get("/records/order").await.expect(200);
            assert_eq!(
                json!([page["seq"], page["data"]]),
                json!([60 * round, Vec::from_iter(live.values())])
            );
            is_done
        })
        .await;
    }
}
