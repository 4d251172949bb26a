//! What readers and receivers see of a restored log.

use serde_json::json;

use crate::{
    backup::{import, log_id},
    support::{events::*, receiver::Receiver, site::Site},
};

crate::on_both_backends!(
    a_reader_of_any_ancestor_goes_on_or_is_told_and_no_webhook_id_is_reused,
    a_store_is_branched_in_place,
);

async fn a_reader_of_any_ancestor_goes_on_or_is_told_and_no_webhook_id_is_reused(mut site: Site) {
    let receiver = Receiver::start();
    let first = site.node().await;
    first.store(apps(3)).await;
    let export = site.run(&["export"]).await.stdout;
    first.store(apps(3)).await;
    let hook = |name: &str, batch: u64| json!({ "handler": "webhook", "url": receiver.url(name), "filter": {}, "after": 0, "batch": batch });
    first.put("/subscribers/a", hook("old", 1)).await.expect(201);
    first.put("/subscribers/b", hook("old-batch", 6)).await.expect(201);
    receiver.wait_for_taken("old", 6).await;
    receiver.wait_for_taken("old-batch", 6).await;

    let middle = Site::new(site.kind).await;
    import(&middle, &export, &[]).await.expect(0, &[]);
    let second = middle.node().await;
    second.store(apps(1)).await;
    let export = middle.run(&["export"]).await.stdout;
    let ancestors = [log_id(&first).await, log_id(&second).await];
    drop(first);
    site = Site::new(site.kind).await;
    import(&site, &export, &[]).await.expect(0, &[]);
    let third = site.node().await;
    third.store(apps(2)).await;

    for (log, shared) in ancestors.iter().zip([3, 4]) {
        third.feed(&format!("log={log}&after={shared}")).await.read_whole(shared, 6).await;
        let (query, gap) = (
            format!("log={log}&after=5"),
            json!({ "from": 5, "to": shared, "reason": "restored" }),
        );
        let mut reader = third.feed(&query).await;
        assert_eq!(reader.news().await.unwrap()["data"], gap);
        reader.read_whole(shared, 6).await;
        let page = third.get(&format!("/events?{query}")).await.expect(200);
        assert_eq!(
            (&page["gap"], column(items(&page["data"]), "/seq")),
            (&gap, seqs(shared + 1..=6))
        );
        let back = third.get(&format!("/events?log={log}&before=7")).await.expect(200);
        assert_eq!(
            json!([back["gap"]["reason"], back["data"][0]["seq"]]),
            json!(["restored", shared])
        );
    }

    third.put("/subscribers/a", hook("new", 1)).await.expect(201);
    third.put("/subscribers/b", hook("new-batch", 6)).await.expect(201);
    receiver.wait_for_taken("new", 6).await;
    receiver.wait_for_taken("new-batch", 6).await;
    let ids = |name| {
        Vec::from_iter(receiver.calls(name).iter().map(|call| call.header("webhook-id").to_owned()))
    };
    assert_eq!(ids("new")[..3], ids("old")[..3]);
    assert!(ids("new")[3..].iter().all(|id| !ids("old").contains(id)));
    assert_ne!(ids("new-batch"), ids("old-batch"));
}

async fn a_store_is_branched_in_place(site: Site) {
    site.run(&["branch"]).await.expect(1, &["no Throughline has served"]);
    let mut node = site.node().await;
    node.store(apps(2)).await;
    node.wait_for_logged("this node relays", 1).await;
    let parent = log_id(&node).await;
    site.run(&["branch"]).await.expect(1, &["Stop "]);
    node.stop().await;
    site.run(&["branch"]).await.expect(0, &["goes on as"]);
    node.revive().await;
    node.store(apps(2)).await;
    let gap = node.get(&format!("/events?log={parent}&after=3")).await.json["gap"].take();
    assert_eq!(gap, json!({ "from": 3, "to": 2, "reason": "restored" }));
}
