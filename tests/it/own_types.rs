//! Types, kinds and rules from the configuration.

use serde_json::{Value, json};

use crate::support::{events::*, site::Site};

crate::on_both_backends!(
    declared_types_are_validated_and_classified,
    an_event_is_taken_as_its_sender_has_it
);
crate::on_backend!(embedded: check_shows_what_would_happen_and_touches_nothing, a_declaration_gives_a_subject_or_replaces_a_rule);

fn declare(site: &mut Site) -> &mut Site {
    std::fs::create_dir(site.path("schemas")).unwrap();
    let schema = json!({
        "required": ["status"],
        "properties": { "status": { "$ref": "#/$defs/status" }, "hosts": { "items": { "type": "string" } } },
        "$defs": { "status": { "enum": ["ok", "failed"] } },
    });
    site.write("schemas/deploy.json", schema.to_string());
    site.configure(
        r#"
        types."*".enabled = false
        types.deploy.schema = "schemas/deploy.json"
        types."com.example.*" = {}
        types."com.example.strict.*".schema = "schemas/deploy.json"
        records.release.schema = "schemas/deploy.json"
        [[rules]]
        when = 'event.type == "deploy" && event.payload.status == "failed"'
        classification = "critical"
        tags = ["on-call", "deploy"]
        [[rules]]
        when = 'event.payload.seconds > 60 || event.attributes.region == "eu"'
        classification = "warning"
        tags = ["watch"]
        "#,
    )
}

async fn declared_types_are_validated_and_classified(mut site: Site) {
    let node = declare(&mut site).node().await;
    for (sent, pointers) in [
        (event("deploy", json!({})), json!(["/payload/status"])),
        (
            event("com.example.strict.a", json!({ "status": "ok", "hosts": ["a", 1] })),
            json!(["/payload/hosts/1"]),
        ),
        (event("com.other", json!({})), json!(["/type"])),
        (event(&format!("com.example.{}", "x".repeat(200)), json!({})), json!(["/type"])),
    ] {
        assert_eq!(
            column(items(&node.post("/events", sent).await.expect(422)["errors"]), "/pointer"),
            pointers
        );
    }
    assert_eq!(
        node.put("/records/release/1", json!({ "status": "?" })).await.expect(422)["errors"][0]["pointer"],
        "/status"
    );
    node.put("/records/release/1", json!({ "status": "ok" })).await.expect(200);

    node.store(json!([
        event("deploy", json!({ "status": "failed", "seconds": 61 })),
        event("deploy", json!({ "status": "ok", "seconds": 60.5 })),
        event("com.example.anything", json!({})),
        with(critical(), "region", "eu"),
    ]))
    .await;
    let log = &node.log().await[1..];
    assert_eq!(
        column(log, "/processed/classification"),
        json!(["critical", "warning", "normal", "critical"])
    );
    let tags = json!([
        ["deploy", "on-call", "watch"],
        ["deploy", "watch"],
        ["com.example.anything"],
        ["sensor", "temperature", "watch"]
    ]);
    assert_eq!(column(log, "/processed/tags"), tags);
    assert_eq!(node.metric(r#"throughline_rule_failures_total{rule="1"}"#).await, Some(1.0));
}

async fn check_shows_what_would_happen_and_touches_nothing(mut site: Site) {
    declare(&mut site)
        .set("MONGO_URI", "mongodb://127.0.0.1:1")
        .set("AMQP_URL", "amqp://127.0.0.1:1");
    assert!(site.run(&["check"]).await.expect(0, &[]).stdout.contains("valid: services back end"));
    let samples = site.write(
        "samples.jsonl",
        format!(
            "{}\n\n{}\n",
            event("deploy", json!({ "status": "failed" })),
            event("deploy", json!({}))
        ),
    );
    let ran = site.run(&["check", &samples]).await.expect(1, &["1 of 2 events would be refused"]);
    let lines: Vec<_> = ran.stdout.lines().collect();
    assert!(lines[1].starts_with(
        r#"line 1: critical: type deploy, tags ["deploy","on-call"], subject null; rule 1 failed"#
    ));
    assert_eq!(lines[2], "line 3: refused: /payload/status is required");
    site.configure("[[rules]]\nwhen = 'event.type = 1'\ntags = ['t']")
        .run(&["check"])
        .await
        .expect(78, &["rules.0.when", "line 1, column 12"]);
}

async fn an_event_is_taken_as_its_sender_has_it(site: Site) {
    let node = site.node().await;
    let paid = json!({ "id": "evt/1%2F é", "type": "invoice.paid", "total": 5 });
    let first = node.store(&paid).await;
    let entry = node.get("/events/evt%2F1%252F%20%C3%A9?source=http").await.expect(200);
    assert_eq!(
        without(entry["raw"].clone(), "timestamp"),
        json!({ "id": first["id"], "source": "http", "type": "invoice.paid", "payload": {}, "attributes": { "id": "evt/1%2F é", "total": 5 } })
    );
    assert_eq!(node.store(&paid).await, first);
    assert_eq!(node.store(&entry["raw"]).await, first);
    node.post("/events?wait=true", with(paid.clone(), "total", 6)).await.problem(409, "seq 1");
    assert_eq!(node.store(with(paid, "source", "other")).await["seq"], 2);

    let numbered = |id: Value| json!({ "id": id, "source": "s", "type": "t" });
    let receipt = node.store(json!([numbered(json!(17)), numbered(json!("17"))])).await;
    assert_eq!(receipt["seqs"], json!([3, 3]));
    assert_eq!(node.get("/events/17?source=s").await.expect(200)["seq"], 3);
    node.get("/events/17").await.problem(404, "?source=");
    let as_cloudevent = with(numbered(json!("17")), "specversion", "1.0");
    assert_eq!(node.post("/events", as_cloudevent).await.expect(202)["id"], receipt["ids"][0]);

    let mut seqs = Vec::new();
    for source in ["a", "b", "a"] {
        let body = json!({ "source": source, "type": "t" }).to_string();
        seqs.push(
            node.post_with("/events?wait=true", &[("idempotency-key", "1")], body)
                .await
                .expect(200),
        );
    }
    assert_eq!(column(&seqs, "/seq"), json!([4, 5, 4]));
}

async fn a_declaration_gives_a_subject_or_replaces_a_rule(mut site: Site) {
    site.write("order.json", json!({ "required": ["lines"] }).to_string());
    site.configure(
        r#"
        types."invoice.*".subject = "event.payload.customer"
        types."invoice.void" = {}
        types.sensor.subject = "event.payload.site"
        records.order.schema = "order.json"
        "#,
    );
    let node = site.node().await;
    let voltage = json!({ "sensorId": "v-1", "metric": "voltage", "value": 230, "unit": "V" });
    node.store(json!([
        event("invoice.paid", json!({ "customer": "cus_1" })),
        event("invoice.void", json!({ "customer": 42 })),
        with(event("invoice.paid", json!({})), "subject", "by attribute"),
        event("invoice.paid", json!({ "customer": {} })),
        event("sensor", with(voltage.clone(), "site", "north")),
        event("sensor", voltage),
    ]))
    .await;
    assert_eq!(
        column(&node.log().await, "/processed/subject"),
        json!(["cus_1", "42", "by attribute", null, "north", "v-1"])
    );
    node.put("/records/order/1", json!({ "lines": [] })).await.expect(200);
    node.put("/records/order/1", json!({ "quantity": 1 })).await.problem(422, "lines");
}
