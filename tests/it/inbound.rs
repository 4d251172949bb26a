//! Providers' webhooks. The signatures in the fixture are by the providers' own libraries.

use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::support::{
    client::{Client, Reply},
    events::*,
    site::Site,
};

crate::on_both_backends!(
    each_providers_delivery_is_stored_once,
    what_is_signed_is_kept_even_if_it_is_no_event
);
crate::on_backend!(embedded: what_is_not_signed_keeps_nothing, wrong_settings_are_named_without_their_secrets);

const GITHUB_SECRET: &str = "It's a Secret to Everybody";
pub const CONFIG: &str = r#"
    inbound.github = { provider = "github", secret = ["an older one", "It's a Secret to Everybody"] }
    inbound.shopify = { provider = "shopify", secret = "example-shopify-secret" }
    inbound.stripe = { provider = "stripe", secret = "whsec_example_secret" }
    inbound.slack = { provider = "slack", secret = "example-slack-secret" }
    inbound.standard = { provider = "standard", secret = "whsec_YW4tZXhhbXBsZS1zZWNyZXQtb2YtMzItYnl0ZXMtb2s=" }
"#;

fn vectors() -> Vec<Value> {
    serde_json::from_str(include_str!("../fixtures/inbound.json")).unwrap()
}

fn mac(secret: &str, text: &str) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), text.as_bytes())
}

pub async fn github(node: &Client, id: &str, body: &str) -> Reply {
    let signature = format!("sha256={}", hex::encode(mac(GITHUB_SECRET, body)));
    let headers = [
        ("x-hub-signature-256", &*signature),
        ("x-github-delivery", id),
        ("x-github-event", "push"),
    ];
    node.with_key(None).post_with("/inbound/github", &headers, body.to_owned()).await
}

async fn send(node: &Client, vector: &Value) -> Reply {
    let headers = vector["headers"].as_object().unwrap().iter();
    let headers: Vec<_> = headers
        .map(|(name, value)| (&**name, value.as_str().unwrap()))
        .chain([("host", "tunnel.example")])
        .collect();
    let path = format!("/inbound/{}", vector["provider"].as_str().unwrap());
    node.post_with(&path, &headers, vector["body"].as_str().unwrap().to_owned()).await
}

/// A signed time in the fixture is stale by now. The unit tests check those as they are.
fn signed_now(mut vector: Value) -> Value {
    let now = jiff::Timestamp::now().as_second().to_string();
    let [secret, body] = ["secret", "body"].map(|name| vector[name].as_str().unwrap());
    vector["headers"] = match vector["provider"].as_str().unwrap() {
        "stripe" => {
            json!({ "stripe-signature": format!("t={now},v1=00,v1={}", hex::encode(mac(secret, &format!("{now}.{body}")))) })
        }
        "slack" => {
            json!({ "x-slack-request-timestamp": now, "x-slack-signature": format!("v0={}", hex::encode(mac(secret, &format!("v0:{now}:{body}")))) })
        }
        "standard" => {
            let signature = BASE64_STANDARD
                .encode(mac("an-example-secret-of-32-bytes-ok", &format!("msg_1.{now}.{body}")));
            json!({ "webhook-id": "msg_1", "webhook-timestamp": now, "webhook-signature": format!("v1,{signature}") })
        }
        _ => return vector,
    };
    vector
}

async fn each_providers_delivery_is_stored_once(mut site: Site) {
    let node = site.configure(CONFIG).node().await;
    let vectors = vectors();
    let changed = with(
        vectors[3].clone(),
        "body",
        r#"{"id":"evt_1","type":"invoice.paid","pending_webhooks":1}"#,
    );
    for vector in vectors.iter().chain(&vectors).chain([&changed]) {
        assert!(send(&node, &signed_now(vector.clone())).await.expect(200)["id"].is_string());
    }
    let challenge =
        with(vectors[4].clone(), "body", r#"{"type":"url_verification","challenge":"<c>"}"#);
    assert_eq!(
        send(&node, &signed_now(challenge)).await.expect(200),
        json!({ "challenge": "<c>" })
    );

    node.store(app("last")).await;
    let log = node.log().await;
    assert_eq!(
        column(&log, "/raw/type"),
        json!([
            "github.issues.opened",
            "github.push",
            "shopify.orders/create",
            "stripe.invoice.paid",
            "slack.app_mention",
            "user.created",
            "app"
        ])
    );
    assert_eq!(log[1]["raw"]["payload"]["note"], "a+b & c");
    for (seq, source, id) in [
        (1, "github", "72d3162e-cc78-11e3-81ab-4c9367dc0958"),
        (4, "stripe", "evt_1"),
        (5, "slack", "Ev1"),
        (6, "standard", "msg_1"),
    ] {
        assert_eq!(
            node.get(&format!("/events/{id}?source={source}")).await.expect(200)["seq"],
            seq
        );
    }
    assert_eq!(node.metric("throughline_events_duplicate_total").await, Some(9.0));
}

async fn what_is_not_signed_keeps_nothing(mut site: Site) {
    let node = site.configure(CONFIG).set("API_KEY", "a-key-with-every-scope").node().await;
    for vector in vectors() {
        send(&node, &with(signed_now(vector.clone()), "body", "{"))
            .await
            .problem(401, "does not match");
        send(&node, &with(vector.clone(), "headers", json!({}))).await.problem(401, "is missing");
        if signed_now(vector.clone()) != vector {
            send(&node, &vector).await.problem(401, "300 seconds");
        }
    }
    node.post("/inbound/other", "{}").await.problem(404, "no inbound webhook");
    assert_eq!(node.store(app("first")).await["seq"], 1);
    assert_eq!(node.stats().await["failedCount"], 0);
}

async fn what_is_signed_is_kept_even_if_it_is_no_event(mut site: Site) {
    site.configure(CONFIG).refuse_undeclared_types();
    let mut node = site.node().await;
    let of_size = |bytes: usize| json!({ "text": "x".repeat(bytes) }).to_string();
    for (id, body, words) in [
        ("large", of_size(1 << 20), "event_bytes"),
        ("text", "no".into(), "cannot be read"),
        ("huge", of_size(20 << 20), "part 1 of 3"),
    ] {
        let receipt = github(&node, id, &body).await.expect(200);
        assert!(receipt["parked"].as_str().unwrap().contains(words), "{receipt}");
    }
    let letters = node.wait_for_letters(5).await;
    assert!(
        letters[2..].iter().map(|letter| letter["body"].as_str().unwrap()).collect::<String>()
            == of_size(20 << 20)
    );

    site.configure(&format!("{CONFIG}\nlimits.event_bytes = '2MiB'"));
    node.restart().await;
    node.post(&format!("/dead-letters/{}/replay", letters[0]["id"].as_str().unwrap()), "")
        .await
        .expect(202);
    assert_eq!(node.wait_for_log(1).await[0]["raw"]["attributes"]["id"], "large");
}

async fn wrong_settings_are_named_without_their_secrets(mut site: Site) {
    site.configure(
        r#"
        inbound.a = { provider = "gitlab", secret = "hidden" }
        inbound.b = { provider = "github" }
        inbound.c = { provider = "standard", secret = "hidden" }
        inbound.d = { provider = "stripe", secret_env = ["SET", "UNSET"] }
        inbound.e = { provider = "slack", secret = "" }
        "#,
    );
    let told = [
        "inbound.a.provider",
        "inbound.b.secret_env",
        "inbound.c.secret",
        "inbound.d.secret_env",
        "inbound.e.secret",
    ];
    assert!(
        !site
            .set("SET", "hidden")
            .run(&["check"])
            .await
            .expect(78, &told)
            .stderr
            .contains("hidden")
    );
}
