//! Types, kinds and rules from the configuration.

use serde_json::json;

use crate::support::{events::*, site::Site};

crate::on_both_backends!(declared_types_are_validated_and_classified);
crate::on_backend!(embedded: check_shows_what_would_happen_and_touches_nothing);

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
