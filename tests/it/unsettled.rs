//! Writes that take effect long after they were sent.

use mongodb::bson::doc;
use serde_json::json;
use throughline::storage::{log::RetentionPolicy, state, trimming::Step};

use crate::{
    contract::{append, retention},
    records::order,
    support::{
        events::*,
        proxy::Proxy,
        services::{Mongo, Services},
        site::{Site, alone},
        until,
    },
};

crate::on_backend!(services:
    a_write_that_is_still_on_its_way_cannot_overtake_an_answer,
    an_append_that_lands_in_a_trimmed_seq_is_made_again,
);

async fn behind_a_proxy(site: &mut Site) -> Proxy {
    let mongo = &Services::shared().await.mongo;
    let proxy = Proxy::to(mongo.port).await;
    site.set("MONGO_URI", mongo.uri_through(proxy.port));
    proxy
}

async fn a_write_that_is_still_on_its_way_cannot_overtake_an_answer(mut site: Site) {
    let proxy = behind_a_proxy(&mut site).await;
    let node = site.node().await;
    node.put("/records/order/1", order(1)).await.expect(200);
    proxy.hold_next(b"held back");
    node.put("/records/order/1", with(order(2), "note", "held back")).await.problem(503, "repeat");

    let seq = node.put("/records/order/1", order(1)).await.expect(200)["seq"].take();
    // That answer has taken the seq of the write that is held back, which can now only fail.
    assert!(proxy.is_holding() && seq.as_u64() > Some(1), "{seq}");
    proxy.let_go();
    assert_eq!(node.get("/records/order/1").await.expect(200)["value"], order(1));
}

/// The members reach each other on loopback, and so cannot be containers.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "part of the soak: see docs/testing.md"]
async fn soak_no_answer_skips_a_write_while_another_nodes_lacks_a_majority() {
    let _alone = alone().await;
    let members = Mongo::cluster().await;
    let primary = Mongo::primary(&members.iter().collect::<Vec<_>>()).await;
    let mut site = Site::new(crate::support::site::Kind::Services).await;
    site.set("MONGO_URI", members[primary].uri_through(members[primary].port));
    let (first, second) = (site.node().await, site.node().await);
    first.put("/records/order/1", order(1)).await.expect(200);

    let secondaries = || members.iter().filter(|member| member.port != members[primary].port);
    for member in secondaries() {
        member.admin(doc! { "fsync": 1, "lock": true }).await.unwrap();
    }
    first.put("/records/order/1", order(2)).await.problem(503, "repeat");
    second.put("/records/order/1", order(1)).await.problem(503, "repeat");
    second.delete("/records/order/absent").await.problem(503, "repeat");
    let if_match = [("if-match", "\"2\"")];
    second
        .call(reqwest::Method::DELETE, "/records/order/1", &if_match, "")
        .await
        .problem(503, "repeat");
    second.wait_until_down("store", "").await;

    for member in secondaries() {
        member.admin(doc! { "fsyncUnlock": 1 }).await.unwrap();
    }
    assert_eq!(second.put("/records/order/1", order(1)).await.expect(200)["seq"], 3);
}

async fn an_append_that_lands_in_a_trimmed_seq_is_made_again(mut site: Site) {
    let other = site.backend().await;
    let proxy = behind_a_proxy(&mut site).await;
    let (slow, event) = (site.backend().await, app("held back"));
    proxy.hold_next(b"held back");
    let meanwhile = async {
        until("the insert", async || proxy.is_holding()).await;
        append(&other, items(&apps(5))).await;
        for mark in [state::RELAYED, state::SETTLED] {
            mark.save(&*other.store, 5, &5).await.unwrap();
        }
        let totals = state::Totals { seq: 5, bytes: 1 << 20, ..Default::default() };
        state::TOTALS.save(&*other.store, 5, &totals).await.unwrap();
        let min_age = std::time::Duration::from_secs(3);
        let policy = RetentionPolicy { max_age: None, max_bytes: Some(0), min_age };
        let retention = retention(&other, policy);
        until("the trimming", async || retention.step().await.unwrap() == Step::Progressed).await;
        proxy.let_go();
    };
    let (outcomes, ()) = tokio::join!(append(&slow, std::slice::from_ref(&event)), meanwhile);
    assert_eq!(outcomes, [throughline::storage::log::Outcome::Stored(6)]);
    let page = site.node().await.get("/events?after=4").await.expect(200);
    assert_eq!((&page["data"][1]["raw"]["id"], &page["data"][1]["seq"]), (&event["id"], &json!(6)));
}
