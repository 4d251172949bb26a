//! Keys that are made at run time: their life, their rate, and the ways to offer one.

use base64::{Engine, prelude::BASE64_STANDARD};
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    backup::import,
    support::{events::*, node::Node, site::Site, until},
};

crate::on_both_backends!(
    a_key_lasts_through_a_restart_and_a_backup_as_a_hash_only,
    an_expired_key_loses_its_feed_and_is_removed,
);
crate::on_backend!(services:
    a_key_works_and_ends_on_every_node,
    wrong_keys_share_their_store_reads,
    an_open_node_stops_when_another_makes_a_key,
);
crate::on_backend!(embedded:
    a_key_can_be_a_password_and_a_brief_one_a_parameter,
    a_rate_counts_events,
    a_key_that_would_be_wider_than_meant_is_refused,
    the_command_line_makes_lists_and_revokes,
);

pub const ADMIN: &str = "a-key-with-every-scope";

async fn guarded(site: &mut Site) -> Node {
    site.set("API_KEY", ADMIN).node().await
}

fn device() -> Value {
    json!({ "name": "device", "scopes": ["ingest", "read"] })
}

async fn a_key_lasts_through_a_restart_and_a_backup_as_a_hash_only(mut site: Site) {
    let mut node = guarded(&mut site).await;
    let (device, _) = node.new_key(device()).await;
    node.restart().await;
    device.store(json!({ "type": "t" })).await;
    let entry = &node.log().await[0];
    assert_eq!([&entry["raw"]["source"], &entry["processed"]["sentBy"]], ["device"; 2]);
    let listed = node.pages("/keys?limit=1&after", "0").await;
    assert_eq!(column(&listed, "/name"), json!(["device", "API_KEY"]));
    node.delete("/keys/API_KEY").await.problem(409, "configuration");
    node.stop().await;

    let (backup, secret) =
        (site.run(&["export"]).await.expect(0, &[]).stdout, device.key.as_deref().unwrap());
    assert!(
        ![&backup, &json!(listed).to_string(), &node.output()]
            .iter()
            .any(|text| text.contains(secret))
    );
    let mut copy = Site::embedded();
    import(&copy, &backup, &[]).await.expect(0, &[]);
    copy.run(&[]).await.expect(78, &["holds keys", "API_KEY"]);
    assert_eq!(guarded(&mut copy).await.with_key(Some(secret)).log().await[0], *entry);
}

async fn an_expired_key_loses_its_feed_and_is_removed(mut site: Site) {
    let node = guarded(&mut site).await;
    let (lasting, _) = node.new_key(with(device(), "expiresIn", "1h")).await;
    let (brief, _) = node.new_key(with(device(), "expiresIn", "4s")).await;
    assert_eq!(brief.feed("").await.news().await, Err(Some(1008)));
    assert_eq!(brief.get("/events").await.status, 401);
    until("the key to leave the store", async || {
        site.run(&["export"]).await.stdout.matches(r#"{"key":"#).count() == 1
    })
    .await;
    lasting.get("/events").await.expect(200);
}

async fn a_key_works_and_ends_on_every_node(mut site: Site) {
    let (maker, other) = (guarded(&mut site).await, site.node().await);
    other.put("/subscribers/w", json!({ "handler": "pull", "filter": {} })).await.expect(201);
    let (made, path) = maker.new_key(json!({ "name": "k", "scopes": ["read", "consume"] })).await;
    let client = other.with_key(made.key.as_deref());
    let (mut feed, sse) =
        (client.feed("").await, client.request(Method::GET, "/sse").send().await.unwrap());
    let (pulled, _) =
        tokio::join!(client.post("/subscribers/w/pull?wait=60s", ""), maker.delete(&path));
    assert_eq!((pulled.status, feed.news().await), (401, Err(Some(1008))));
    assert!(sse.text().await.unwrap().contains("hello"));
    client.get("/events").await.problem(401, "not known");
    other.delete(&path).await.problem(404, "no key");
}

async fn wrong_keys_share_their_store_reads(mut site: Site) {
    use mongodb::bson::{Document, doc};
    const REQUESTS: u64 = 400;
    let (node, mongo) = (guarded(&mut site).await, site.mongo().await);
    mongo.run_command(doc! { "profile": 2 }).await.unwrap();
    let started = std::time::Instant::now();
    let ask = async |n| {
        node.with_key(Some(&format!("tlk_{n}"))).get("/events").await.problem(401, "not known")
    };
    futures_util::future::join_all((0..REQUESTS).map(ask)).await;
    let profile = mongo.collection::<Document>("system.profile");
    let reads =
        profile.count_documents(doc! { "command.filter._id": { "$regex": "^key" } }).await.unwrap();
    assert!((1..=2 + started.elapsed().as_millis() as u64 / 80).contains(&reads), "{reads}");
}

async fn an_open_node_stops_when_another_makes_a_key(mut site: Site) {
    let mut open = site.node().await;
    open.post("/keys", device()).await.problem(403, "API_KEY");
    guarded(&mut site).await.new_key(device()).await;
    assert_eq!(open.exit_code().await, Some(78));
}

async fn a_key_can_be_a_password_and_a_brief_one_a_parameter(mut site: Site) {
    let node = guarded(site.set("LOG_LEVEL", "trace")).await;
    let make =
        async |life: &str| node.new_key(with(device(), "expiresIn", life)).await.0.key.unwrap();
    let (nobody, brief, long) = (node.with_key(None), make("24h").await, make("25h").await);
    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("anyone:{long}")));
    nobody
        .post_with("/events", &[("authorization", &basic)], app("a").to_string())
        .await
        .expect(202);
    nobody.post(&format!("/events?wait=true&key={brief}"), app("b")).await.expect(200);
    nobody.feed(&format!("key={brief}&after=0")).await.read_whole(0, 2).await;
    for key in [&long, ADMIN] {
        nobody.get(&format!("/events?key={key}")).await.problem(401, "24 hours");
    }
    for path in ["/events?limit=x&", "/events?other=1&", "/nowhere?", "/events/%ff?"] {
        let reply = nobody.get(&format!("{path}key={brief}")).await;
        assert!(reply.status >= 400 && !reply.text().contains(&brief));
    }
    assert!(!node.output().contains("tlk_"));
}

async fn a_rate_counts_events(mut site: Site) {
    let node = guarded(&mut site).await;
    let (client, _) =
        node.new_key(json!({ "name": "k", "scopes": ["ingest", "records"], "rate": "10/h" })).await;
    let never = client.post("/events", apps(11)).await;
    assert_eq!((never.status, never.header("retry-after")), (429, ""));
    client.store(apps(9)).await;
    let later = client.post("/events", apps(2)).await;
    assert!(
        later.status == 429 && (200..=360).contains(&later.header("retry-after").parse().unwrap())
    );
    client.put("/records/order/1", crate::records::order(1)).await.expect(200);
    client.post("/logs", "{}").await.problem(429, "10/h");
    assert_eq!(node.store(app("next")).await["seq"], 11);

    let (paced, _) = node.new_key(with(device(), "rate", "20/s")).await;
    let file = site.write("events.json", apps(50).to_string());
    let sent =
        site.set("PORT", node.port).run(&["send", &file, "--key", &paced.key.unwrap()]).await;
    assert_eq!(sent.expect(0, &[]).stdout, "50 accepted, 0 rejected\n");
}

async fn a_key_that_would_be_wider_than_meant_is_refused(mut site: Site) {
    let node = guarded(&mut site).await;
    let one = json!({ "subject": "a" });
    for (settings, pointer) in [
        (with(device(), "filter", json!({})), "/filter"),
        (with(device(), "filter", Value::Null), "/filter"),
        (with(device(), "filter", json!({ "type": "a", "subject": null })), "/filter/subject"),
        (with(device(), "filter", json!({ "subject": [] })), "/filter/subject"),
        (with(device(), "filter", json!({ "tag": "a" })), "/filter"),
        (with(device(), "filter", json!({ "where": "payload.a" })), "/filter/where"),
        (with(device(), "filters", one.clone()), "/filters"),
        (json!({ "name": "k", "scopes": ["admin"], "filter": one }), "/scopes"),
        (json!({ "name": "k", "scopes": ["consume"], "subscribers": [] }), "/subscribers"),
        (with(device(), "streams", json!(["other"])), "/streams"),
        (with(device(), "rate", "100"), "/rate"),
        (with(device(), "expiresIn", "0s"), "/expiresIn"),
        (with(device(), "name", "a b"), "/name"),
    ] {
        assert_eq!(
            node.post("/keys", &settings).await.expect(422)["errors"][0]["pointer"],
            pointer,
            "{settings}"
        );
    }
    site.configure(
        "keys.k = { key = 'sixteen-characters', scopes = ['admin'], filter.type = '*a' }",
    );
    site.run(&["check"]).await.expect(78, &["keys.k.scopes", "keys.k.filter.type"]);
}

async fn the_command_line_makes_lists_and_revokes(mut site: Site) {
    let node = guarded(&mut site).await;
    site.set("PORT", node.port);
    let run = async |line: &str| {
        site.run(&line.split(' ').collect::<Vec<_>>()).await.expect(0, &[]).stdout
    };
    let made: Value = serde_json::from_str(
        &run("keys create c --scope read,ingest --subject a --rate 5/s --expires-in 1h").await,
    )
    .unwrap();
    assert_eq!(
        json!([made["scopes"], made["filter"], made["rate"]]),
        json!([["read", "ingest"], { "subject": "a" }, "5/s"])
    );
    let client = node.with_key(made["key"].as_str());
    client.get("/events").await.expect(200);
    assert_eq!(run("keys list").await.lines().count(), 2);
    run(&format!("keys revoke {}", made["id"].as_str().unwrap())).await;
    client.get("/events").await.expect(401);
}
