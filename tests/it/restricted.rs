//! A key with a filter sees and changes only what is its own.

use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    keys::ADMIN,
    support::{client::Client, events::*, node::Node, site::Site, until},
};

crate::on_both_backends!(
    no_route_shows_a_restricted_key_the_data_of_another,
    a_feed_keeps_to_both_filters_from_the_store_and_live,
    what_was_rejected_is_held_to_the_filter_when_it_is_replayed,
);
crate::on_backend!(embedded:
    a_restricted_key_cannot_take_the_ids_of_others,
    a_worker_gets_only_facts_that_its_key_may_see,
);

const CONFIG: &str = r#"
    types."invoice.*".subject = "event.payload.customer"
    records.note = {}
"#;
/// In everything that belongs to someone else.
const THEIRS: &str = "zz-theirs";

fn invoice(customer: &str) -> Value {
    event("invoice.paid", json!({ "customer": customer }))
}

async fn start(site: &mut Site, filter: Value) -> (Node, Client) {
    let node = site.set("API_KEY", ADMIN).configure(CONFIG).node().await;
    let scopes = ["ingest", "records", "read", "consume"];
    let (client, _) =
        node.new_key(json!({ "name": "ours", "scopes": scopes, "filter": filter })).await;
    (node, client)
}

async fn no_route_shows_a_restricted_key_the_data_of_another(mut site: Site) {
    let own = "event.payload.customer == 'a' || event.payload.value.customer == 'a'";
    let (node, client) = start(&mut site, json!({ "where": own })).await;
    let hidden = with(invoice(THEIRS), "source", THEIRS);
    node.store(json!([hidden, invoice("a"), event(THEIRS, json!({})), { "type": "app", "source": THEIRS }])).await;
    for (id, customer) in [("1", "a"), ("2", THEIRS), (THEIRS, "b")] {
        node.put(&format!("/records/note/{id}"), json!({ "customer": customer })).await.expect(200);
    }
    node.put("/subscribers/all", json!({ "handler": "pull", "filter": {}, "after": 0 }))
        .await
        .expect(201);

    let (by_id, mine) =
        (format!("/events/{}", hidden["id"].as_str().unwrap()), json!({ "customer": "a" }));
    let otlp = json!({ "resourceLogs": [{ "scopeLogs": [{ "logRecords": [{}] }] }] });
    let (none, receipt) = (Value::Null, json!({ "receipt": "r" }));
    let description = node.get("/openapi.json").await.expect(200);
    for (path, operations) in description["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            let (method, named) = (method.to_uppercase(), path.replace("{name}", "all"));
            // Each is a path, a body, the status, and the seqs in the answer's `data`.
            let probes: Vec<(&str, Value, u16, Value)> = match &*format!("{method} {path}") {
                _ if operation["security"][0]["key"][0] == "admin" => {
                    vec![(&named, none.clone(), 403, none.clone())]
                }
                "GET /stats" | "GET /metrics" => vec![(path, none.clone(), 403, none.clone())],
                "GET /" | "GET /healthz" | "GET /readyz" | "GET /openapi.json"
                | "OPTIONS /events" => {
                    vec![(path, none.clone(), 200, none.clone())]
                }
                "GET /assets/{name}" | "POST /inbound/{name}" => {
                    vec![(&named, none.clone(), 404, none.clone())]
                }
                // The next test has these.
                "GET /ws" | "GET /sse" => vec![],
                "GET /events" => vec![
                    ("/events?after=0", none.clone(), 200, json!([2, 4])),
                    ("/events?where=true&type=*", none.clone(), 200, json!([4, 2])),
                    ("/events?subject=zz-theirs", none.clone(), 200, json!([])),
                ],
                "GET /alerts" | "GET /alerts/{name}" => {
                    vec![(&named, none.clone(), 403, none.clone())]
                }
                "GET /streams" => vec![(path, none.clone(), 200, json!([null]))],
                "GET /counts" => {
                    vec![("/counts?by=source", none.clone(), 200, json!([null, null]))]
                }
                "GET /latest" => vec![(path, none.clone(), 200, json!([2, 4]))],
                "GET /events/{id}" => vec![(&by_id, none.clone(), 404, none.clone())],
                "POST /events" => {
                    vec![(path, json!([invoice("a"), invoice("b")]), 403, none.clone())]
                }
                "POST /logs" => vec![(path, json!({}), 403, none.clone())],
                "POST /v1/logs" => vec![(path, otlp.clone(), 403, none.clone())],
                "GET /records/{kind}" => {
                    vec![("/records/note?limit=1", none.clone(), 200, json!([4]))]
                }
                "GET /records/{kind}/{id}" | "DELETE /records/{kind}/{id}" => {
                    vec![("/records/note/2", none.clone(), 404, none.clone())]
                }
                "PUT /records/{kind}/{id}" => vec![
                    ("/records/note/2", mine.clone(), 403, none.clone()),
                    ("/records/note/1", json!({ "customer": "b" }), 403, none.clone()),
                    ("/records/note/1", mine.clone(), 200, none.clone()),
                ],
                "POST /subscribers/{name}/pull"
                | "POST /subscribers/{name}/ack"
                | "POST /subscribers/{name}/extend"
                | "POST /subscribers/{name}/nack" => {
                    vec![(&named, receipt.clone(), 403, none.clone())]
                }
                route => panic!("{route} has no rule for a restricted key in this test"),
            };
            for (path, body, status, seqs) in probes {
                let body = if body.is_null() { String::new() } else { body.to_string() };
                let reply = client.call(method.parse().unwrap(), path, &[], body).await;
                assert!(!reply.text().contains(THEIRS), "{method} {path}: {}", reply.text());
                let found =
                    reply.json["data"].as_array().map_or(Value::Null, |data| column(data, "/seq"));
                assert_eq!(
                    (reply.status, found, &reply.json["next"]),
                    (status, seqs, &none),
                    "{method} {path}"
                );
            }
        }
    }
    assert_eq!(node.store(app("next")).await["seq"], 7);
    client.delete("/records/note/1").await.expect(200);
}

async fn a_feed_keeps_to_both_filters_from_the_store_and_live(mut site: Site) {
    let (mut node, client) =
        start(&mut site, json!({ "type": "invoice.*", "subject": ["a", "b"] })).await;
    let mix =
        || json!([invoice(THEIRS), invoice("a"), invoice("b"), with(app(THEIRS), "subject", "a")]);
    node.store(mix()).await;
    node.restart().await;
    let (mut all, mut narrowed) =
        (client.feed("after=0").await, client.feed("after=0&subject=b&subject=zz-theirs").await);
    let mut sse = client.request(Method::GET, "/sse?after=0").send().await.unwrap();
    node.store(mix()).await;

    // The cursor moves past the last entry in place of a stats frame.
    let mut text = String::new();
    while !text.contains(":8\n\n") {
        text += str::from_utf8(&sse.chunk().await.unwrap().unwrap()).unwrap();
    }
    assert!(
        !text.contains(THEIRS)
            && !text.contains("stats")
            && text.matches("invoice.paid\",\"payload").count() == 4,
        "{text}"
    );
    node.store(invoice("b")).await;
    for (feed, seqs) in [(&mut all, &[2, 3, 6, 7, 9][..]), (&mut narrowed, &[3, 7, 9])] {
        for seq in seqs {
            assert_eq!(feed.frame().await.unwrap()["data"]["seq"], *seq);
        }
    }
}

async fn what_was_rejected_is_held_to_the_filter_when_it_is_replayed(mut site: Site) {
    let (mut node, client) = start(&mut site, json!({ "type": "invoice.*", "subject": "a" })).await;
    let large = |customer| with(invoice(customer), "text", "x".repeat(1 << 20));
    client
        .post("/events", json!([invoice("a"), { "type": "app" }]))
        .await
        .problem(403, "type or source");
    client.store(json!([invoice("a"), large("a"), large("b")])).await;
    node.wait_for_letters(2).await;

    site.configure(&format!("{CONFIG}\nlimits.event_bytes = '2MiB'"));
    node.restart().await;
    node.post("/dead-letters/replay?reason=invalid", "").await.expect(202);
    assert_eq!(column(&node.wait_for_log(2).await, "/processed/sentBy"), json!(["ours", "ours"]));
    assert!(
        node.wait_for_letters(1).await[0]["error"].as_str().unwrap().contains("outside the filter")
    );
}

async fn a_restricted_key_cannot_take_the_ids_of_others(mut site: Site) {
    let (node, by_subject) = start(&mut site, json!({ "subject": "a" })).await;
    let device = |subject| json!({ "name": "d", "scopes": ["ingest", "read"], "filter": { "source": "d", "subject": subject } });
    let (by_source, _) = node.new_key(device("a")).await;
    let event = |id: &Value, source, subject| json!({ "id": id, "source": source, "type": "t", "subject": subject });
    let named = json!("evt_1");
    let (random, mapped) = (
        json!(uuid::Uuid::new_v4()),
        json!(throughline::event::id::within_source("billing", "evt_1")),
    );
    let idempotent = async |client: &Client, subject| {
        let body = event(&Value::Null, "billing", subject).to_string();
        client.post_with("/events?wait=true", &[("idempotency-key", "k")], body).await.expect(200)
    };
    for id in [&named, &random, &mapped] {
        by_source.store(event(id, "d", "a")).await;
        by_subject.store(event(id, "billing", "a")).await;
    }
    idempotent(&by_subject, "a").await;
    by_subject
        .post("/events?wait=true", with(event(&named, "billing", "a"), "specversion", "1.0"))
        .await
        .expect(409);

    let genuine =
        node.store(json!([event(&named, "billing", "b"), event(&random, "billing", "b")])).await;
    assert_eq!((&genuine["ids"], &genuine["seqs"]), (&json!([mapped, random]), &json!([8, 9])));
    assert_eq!(idempotent(&node, "b").await["seq"], 10);

    // Its own ids still find its own events, and make a resend a duplicate.
    let found = by_subject.get("/events/evt_1?source=billing").await.expect(200);
    assert_eq!([&found["seq"], &by_subject.store(&found["raw"]).await["seq"]], [2, 2]);
    assert_eq!(node.get("/events/evt_1?source=d").await.expect(200)["seq"], 1);
    let (neighbour, _) = node.new_key(device("b")).await;
    let conflict =
        neighbour.post("/events?wait=true", event(&named, "d", "b")).await.problem(409, "is taken");
    assert!(!conflict.to_string().contains("seq"));
}

async fn a_worker_gets_only_facts_that_its_key_may_see(mut site: Site) {
    let (node, client) = start(&mut site, json!({ "subject": "a" })).await;
    let pulled = |filter| json!({ "handler": "pull", "filter": filter, "after": 0, "retry": { "max_retries": 0 } });
    node.store(json!([invoice(THEIRS), invoice("a")])).await;
    node.put("/subscribers/w", pulled(json!({}))).await.expect(201);
    node.post("/subscribers/w/skip", json!({ "seq": 1 })).await.expect(204);
    node.wait_for_letters(1).await;
    for name in ["w", "absent"] {
        client.post(&format!("/subscribers/{name}/pull"), "").await.problem(403, "filter");
    }
    let (named, _) =
        node.new_key(json!({ "name": "k", "scopes": ["consume"], "subscribers": ["other"] })).await;
    named.post("/subscribers/w/pull", "").await.problem(403, "not for this subscriber");

    // The parked fact is from when the subscriber wanted everything.
    node.put("/subscribers/w", pulled(json!({ "subject": "a", "type": "invoice.*" })))
        .await
        .expect(200);
    node.post("/dead-letters/replay?reason=skipped", "").await.expect(202);
    let mut seqs = Vec::new();
    until("its own fact, while the other stays parked", async || {
        let reply = client.post("/subscribers/w/pull?limit=1", "").await;
        if let Some(fact) = reply.json["data"].get(0) {
            seqs.push(fact["seq"].clone());
            client
                .post("/subscribers/w/ack", json!({ "receipt": reply.json["receipt"] }))
                .await
                .expect(204);
        }
        !seqs.is_empty() && node.stats().await["failedCount"] == 1
    })
    .await;
    assert_eq!(seqs, [2]);
}
