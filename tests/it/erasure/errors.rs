//! Errors that an event has caused must keep nothing of it.

use serde_json::json;

use super::{MARKER, assert_nowhere, erase, wait_until_planted};
use crate::{
    backup::import,
    support::{client::Client, events::*, receiver::Receiver, site::Site},
};

crate::on_both_backends!(
    the_error_of_a_body_expression_keeps_no_value,
    errors_of_format_2_that_quote_a_value_are_cut,
);

/// Makes a webhook whose `body` fails on the one event that has the marker.
async fn fail_a_body(node: &Client, receiver: &Receiver) {
    let body = "fact.payload.email + 1";
    let settings = json!({ "handler": "webhook", "url": receiver.url("w"), "filter": { "type": "t" }, "body": body });
    node.put("/subscribers/w", settings).await.expect(201);
    node.store(event("t", json!({ "email": MARKER }))).await;
    let error = node.wait_for_letters(1).await[0]["error"].take();
    assert!(error.as_str().unwrap().contains("its body expression failed"), "{error}");
    // The second entry tells of the parking.
    node.wait_for_log(2).await;
    let failed = node.get("/subscribers/w/deliveries").await.expect(200);
    assert_eq!(column(items(&failed["data"]), "/error"), json!([error]));
}

async fn assert_gone(site: &Site, node: &Client) {
    assert_eq!(erase(node, json!({ "q": MARKER })).await, 1);
    assert_nowhere(site, &[node]).await;
    let deliveries = node.get("/subscribers/w/deliveries").await;
    assert!(deliveries.text().contains("expression failed") && !deliveries.text().contains(MARKER));
}

async fn the_error_of_a_body_expression_keeps_no_value(mut site: Site) {
    site.configure("records.note = {}");
    let (receiver, node) = (Receiver::start(), site.node().await);
    fail_a_body(&node, &receiver).await;
    assert_gone(&site, &node).await;
    assert!(!node.output().contains(MARKER));
}

async fn errors_of_format_2_that_quote_a_value_are_cut(mut site: Site) {
    site.configure("records.note = {}");
    let (receiver, old) = (Receiver::start(), Site::embedded());
    let mut node = old.node().await;
    fail_a_body(&node, &receiver).await;
    node.store(app("another")).await;
    node.put("/subscribers/p", json!({ "handler": "pull", "filter": {}, "after": 2 }))
        .await
        .expect(201);
    node.post("/subscribers/p/skip", json!({ "seq": 3 })).await.expect(204);
    node.stop().await;
    let quoting = format!("its body expression failed: {MARKER} (");
    let backup = (old.run(&["export"]).await.expect(0, &[]).stdout)
        .replace("its body expression failed (", &quoting)
        .replace("it was skipped", &format!("it was skipped after: {quoting}"));
    import(&site, &backup, &[]).await.expect(0, &[]);

    let node = site.node().await;
    let copies = [
        [r#"{"subscriber":"#, "lastError"],
        [r#"{"item":"#, r#""kind":"attempts""#],
        [r#"{"deadLetter":"#, r#""reason":"skipped""#],
    ];
    wait_until_planted(&site, &copies).await;
    assert_gone(&site, &node).await;
    assert_eq!(column(&node.wait_for_letters(1).await, "/body/seq"), json!([3]));
}
