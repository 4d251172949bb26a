//! What an erasure waits for, and what it does meanwhile.

use serde_json::{Value, json};

use super::{MARKER, assert_nowhere, begin, erase, finish};
use crate::{
    records::order,
    support::{
        client::Client, events::*, eventually, proxy::Proxy, services::Services, site::Site, until,
    },
};

crate::on_both_backends!(
    it_finishes_while_the_queues_are_never_empty,
    it_waits_out_its_own_retries_and_not_those_of_later_events,
);
crate::on_backend!(embedded: one_that_an_export_holds_up_says_so_and_later_ones_still_erase);
crate::on_backend!(services: one_that_the_broker_holds_up_says_so_and_later_ones_still_erase);

async fn it_finishes_while_the_queues_are_never_empty(mut site: Site) {
    let config = "subscribers.audit = { bindings = ['#'], ordered = false }";
    let node = site.configure(config).node().await;
    node.store(about([MARKER])).await;
    let backlog = async || node.stats().await["subscribers"]["audit"]["backlog"].as_u64();
    let writing = async {
        for quantity in 1..u64::MAX {
            node.put("/records/order/1", order(quantity)).await.expect(200);
            node.store(json!([app("a"), "no event"])).await;
            if backlog().await < Some(300) {
                node.store(apps(300)).await;
            }
        }
    };
    let erasing = async {
        until("a backlog", async || backlog().await > Some(100)).await;
        erase(&node, json!({ "subject": MARKER })).await
    };
    tokio::select! {
        erased = erasing => assert_eq!(erased, 1),
        () = writing => unreachable!(),
    }
    assert!(!site.run(&["export"]).await.expect(0, &[]).stdout.contains(MARKER));
}

async fn it_waits_out_its_own_retries_and_not_those_of_later_events(mut site: Site) {
    let node = site
        .configure("records.note = {}\nworker.retry = { max_retries = 2, initial_delay = '500ms' }")
        .node()
        .await;
    site.refuse_source(Some("poison")).await;
    let refused = |subject| with(about([subject])[0].take(), "source", "poison");
    node.post("/events", refused(MARKER)).await.expect(202);
    let sending = async {
        loop {
            node.post("/events", refused("other")).await.expect(202);
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    };
    tokio::select! { _ = erase(&node, json!({ "subject": MARKER })) => {}, never = sending => never };
    // An export does not show RabbitMQ's queues. This one is parked after all that they still hold.
    node.post("/events", refused("the last")).await.expect(202);
    until("its letter", async || node.get("/dead-letters").await.text().contains("the last")).await;
    assert!(!site.run(&["export"]).await.expect(0, &[]).stdout.contains(MARKER));
}

/// Begins two erasures, each of one entry, and returns their paths once both are held up by `cause`.
async fn hold_up_two(node: &Client, cause: &str) -> [String; 2] {
    let is_cause =
        |held_up_by: &Value| held_up_by.as_str().is_some_and(|text| text.contains(cause));
    let mut paths = Vec::new();
    for subject in ["first", MARKER] {
        let path = begin(node, json!({ "subject": subject })).await;
        let status = eventually("an erased entry, and the cause", async || {
            let status = node.get(&path).await.expect(200);
            (status["erased"] == 1 && is_cause(&status["heldUpBy"])).then_some(status)
        });
        assert_eq!(status.await["state"], "running");
        paths.push(path);
    }
    until("the entries to be erased for readers", async || {
        let mut feed = node.feed("after=0").await;
        column(&feed.entries(2).await, "/raw/source") == json!(["erased", "erased"])
    })
    .await;
    let pending = node.stats().await["erasures"].take();
    assert!(pending["running"] == 2 && is_cause(&pending["heldUpBy"]), "{pending}");
    assert_eq!(node.metric("throughline_erasure_held_up").await, Some(1.0));
    paths.try_into().unwrap()
}

async fn finish_two(site: &Site, node: &Client, paths: [String; 2]) {
    for path in paths {
        assert_eq!(finish(node, &path).await, 1);
    }
    assert_eq!(node.stats().await["erasures"], json!({ "running": 0, "heldUpBy": null }));
    assert_nowhere(site, &[node]).await;
}

async fn one_that_an_export_holds_up_says_so_and_later_ones_still_erase(mut site: Site) {
    let node = site.configure("records.note = {}").node().await;
    node.store(about(["first", MARKER])).await;
    let snapshot = site.sqlite();
    snapshot.execute_batch("BEGIN; SELECT count(*) FROM blocks").unwrap();
    let paths = hold_up_two(&node, "an export").await;
    drop(snapshot);
    finish_two(&site, &node, paths).await;
}

async fn one_that_the_broker_holds_up_says_so_and_later_ones_still_erase(mut site: Site) {
    let rabbit = &Services::shared().await.rabbit;
    let proxy = Proxy::to(rabbit.port).await;
    site.set("AMQP_URL", rabbit.url_through(proxy.port, &site.name));
    let node = site.configure("records.note = {}").node().await;
    node.store(about(["first", MARKER])).await;
    proxy.cut();
    node.wait_until_down("broker", "").await;
    node.get("/readyz?for=ingest").await.problem(503, "broker");
    let paths = hold_up_two(&node, "the queue events.work: the broker is unavailable").await;
    proxy.restore();
    finish_two(&site, &node, paths).await;
}
