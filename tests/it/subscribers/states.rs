//! Each subscriber's state, and what `/stats` and its frame say of many.

use serde_json::{Value, json};

use super::{add_webhook, webhook};
use crate::support::{events::*, eventually, receiver::Receiver, site::Site};

crate::on_both_backends!(
    the_frame_counts_all_subscribers_and_lists_those_in_trouble_first,
    a_damaged_subscriber_hides_no_other_and_can_be_deleted,
);

async fn the_frame_counts_all_subscribers_and_lists_those_in_trouble_first(mut site: Site) {
    let receiver = Receiver::start();
    receiver.answer(|_| 503);
    let mut node = site.configure(&Receiver::subscriber(receiver.port, "left", "")).node().await;
    for number in 0..120 {
        let idle = json!({ "handler": "pull", "filter": { "type": "none" } });
        node.put(&format!("/subscribers/a{number}"), idle).await.expect(201);
    }
    node.put("/subscribers/y", json!({ "handler": "pull", "filter": {} })).await.expect(201);
    for name in ["off", "z"] {
        add_webhook(&node, &receiver, name, json!({})).await;
    }
    node.store(apps(1001)).await;
    for name in ["left", "off"] {
        node.wait_for_stat(&format!("/subscribers/{name}/state"), "failing").await;
    }
    let disabled = webhook(&receiver, "off", json!({ "enabled": false }));
    node.put("/subscribers/off", disabled).await.expect(200);
    site.configure("");
    node.restart().await;

    let mut feed = node.feed("").await;
    let frame =
        eventually("a frame with the failing one first, and then the one behind", async || {
            let text = feed.text().await.unwrap();
            let (_, listed) = text.split_once(r#""subscribers":{"z":"#)?;
            listed
                .split_once("},")?
                .1
                .starts_with(r#""y":"#)
                .then(|| text.parse::<Value>().unwrap())
        });
    let stats = frame.await["data"].take();
    assert_eq!(stats["subscribers"].as_object().unwrap().len(), 52);
    assert_eq!(
        stats["subscriberStates"],
        json!({ "healthy": 123, "failing": 1, "disabled": 1, "orphaned": 1, "unknown": 0 })
    );
    for (name, state) in [("off", "disabled"), ("left", "orphaned")] {
        let shown = node.get(&format!("/subscribers/{name}")).await.expect(200);
        assert_eq!(json!([shown["state"], shown["failing"]]), json!([state, false]));
    }
}

async fn a_damaged_subscriber_hides_no_other_and_can_be_deleted(site: Site) {
    let node = site.node().await;
    for name in ["bad", "good"] {
        let settings = json!({ "handler": "pull", "filter": {} });
        node.put(&format!("/subscribers/{name}"), settings).await.expect(201);
    }
    site.set_state("subscriber:bad", Some("{")).await;
    let listed = node.get("/subscribers").await.expect(200);
    assert!(items(&listed["data"]).iter().any(|subscriber| subscriber["name"] == "good"));
    node.delete("/subscribers/bad").await.expect(204);
    node.get("/subscribers/bad").await.expect(404);
}
