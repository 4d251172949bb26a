//! Subscribers in stored data: the queues of format 1, and backups.

use std::fs;

use serde_json::{Value, json};
use throughline::{
    broker::{Destination, Message, Properties},
    features::dead_letters::{Parking, Reason},
};

use super::add_webhook;
use crate::{
    backup::{fixture, import, restore_format_1},
    support::{
        events::*,
        receiver::Receiver,
        site::{Kind, Site},
        until,
    },
};

crate::on_both_backends!(
    the_queue_of_a_format_1_webhook_is_delivered_and_removed,
    so_are_the_waiting_facts_of_a_format_1_backup,
    a_backup_moves_subscribers_with_what_they_are_owed,
    a_backup_of_format_2_is_imported_whole,
);

const QUEUE: &str = "subscriber.hook";
/// Retention has taken the entries up to 4091, and the head is 4098.
const WAITING: [u64; 5] = [4000, 4001, 4091, 4093, 4098];

fn old_fact(seq: u64) -> String {
    let log = "6b3d440c-63a5-49f0-ab2a-b9952312c2f9";
    json!({ "log": log, "seq": seq, "kind": "app", "id": "i", "occurredAt": "2026-12-31T05:37:00Z", "payload": {} }).to_string()
}

async fn assert_delivers_the_waiting_facts(
    site: &Site,
    receiver: &Receiver,
) -> crate::support::node::Node {
    let node = site.node().await;
    node.store(app("new")).await;
    assert_eq!(receiver.wait_for_taken("hook", 6).await, json!([&WAITING[..], &[4099]].concat()));
    assert_eq!(receiver.calls("hook")[0].body, old_fact(4000));
    node
}

async fn the_queue_of_a_format_1_webhook_is_delivered_and_removed(mut site: Site) {
    restore_format_1(&site).await;
    // A `log` subscriber still has the queues that every subscriber had.
    let backend =
        site.configure("subscribers.hook = { handler = 'log', bindings = ['#'] }").backend().await;
    let message = |seq| Message {
        destination: Destination::Queue(QUEUE.into()),
        properties: Properties::json(),
        body: old_fact(seq).into(),
    };
    backend.broker.publish(&WAITING.map(message)).await.unwrap();
    let parking = Parking { reason: Reason::RetriesExhausted, error: "no".into(), attempts: 4 };
    let mut letter = parking.letter("hook", uuid::Uuid::nil(), old_fact(7).into());
    letter.headers.clear();
    backend.store.add_letters(vec![letter]).await.unwrap();
    backend.store.close().await;
    backend.broker.close().await;

    let receiver = Receiver::start();
    site.configure(&Receiver::subscriber(receiver.port, "hook", ""));
    let mut node = assert_delivers_the_waiting_facts(&site, &receiver).await;
    node.restart().await;
    node.post(&format!("/dead-letters/replay?queue={QUEUE}"), "").await.expect(202);
    assert_eq!(items(&receiver.wait_for_taken("hook", 7).await)[6..], [7]);
    if site.kind == Kind::Services {
        let passive = lapin::options::QueueDeclareOptions { passive: true, ..Default::default() };
        assert!(
            site.amqp()
                .await
                .queue_declare(QUEUE.into(), passive, Default::default())
                .await
                .is_err()
        );
    } else {
        let rows = site.sqlite().query_row(
            "SELECT count(*) FROM messages WHERE queue = ?",
            [QUEUE],
            |row| row.get(0),
        );
        assert_eq!(rows, Ok(0));
    }
}

async fn so_are_the_waiting_facts_of_a_format_1_backup(mut site: Site) {
    let message = |seq| json!({ "message": { "queue": QUEUE, "properties": Properties::json(), "body": { "text": old_fact(seq) } } });
    let messages = WAITING.map(|seq| format!("{}\n", message(seq))).concat();
    let backup = fs::read_to_string(fixture(1, "backup.jsonl")).unwrap();
    let backup = backup.replace(r#"{"end":{"lines":16}}"#, &(messages + r#"{"end":{"lines":21}}"#));
    let receiver = Receiver::start();
    site.configure(&Receiver::subscriber(receiver.port, "hook", ""));
    import(&site, &backup, &[]).await.expect(0, &[]);
    assert_delivers_the_waiting_facts(&site, &receiver).await;
}

async fn a_backup_moves_subscribers_with_what_they_are_owed(mut site: Site) {
    let receiver = Receiver::start();
    receiver.answer(|call| if call.json["seq"] == 1 { 200 } else { 503 });
    let mut old = site.configure("retention = { max_age = '5s', min_age = '5s' }").node().await;
    add_webhook(&old, &receiver, "a", json!({ "headers": { "x-token": "t" } })).await;
    old.store(apps(5)).await;
    until("the trimming", async || old.get("/events").await.json["gap"]["to"] == 4).await;
    old.stop().await;

    let target =
        Site::new(if site.kind == Kind::Embedded { Kind::Services } else { Kind::Embedded }).await;
    import(&target, &site.run(&["export"]).await.expect(0, &[]).stdout, &["--new-log-id"])
        .await
        .expect(0, &[]);
    receiver.answer(|_| 200);
    let new = target.node().await;
    assert_eq!(receiver.wait_for_taken("a", 5).await, seqs(1..=5));
    let last = receiver.calls("a").pop().unwrap();
    assert_eq!(
        (last.header("x-token"), &last.json["log"]),
        ("t", &new.feed("").await.hello["log"])
    );
    assert_eq!(new.get("/subscribers/a/deliveries?seq=1").await.json["data"][0]["status"], 200);
}

/// Its subscriber has done seq 1, has failed at 2, and was told to send 1 again. Retention has
/// taken the entries up to 5, of 6.
async fn a_backup_of_format_2_is_imported_whole(mut site: Site) {
    // Attempts are kept for a week, by their position, which is a time in 1,024ths of a
    // microsecond. The fixture's one item of attempts is therefore moved to the present.
    let now = jiff::Timestamp::now().as_microsecond() * 1024;
    let backup = fs::read_to_string(fixture(2, "backup.jsonl")).unwrap();
    import(&site, &backup.replace("1841943022862539068", &now.to_string()), &[])
        .await
        .expect(0, &[]);
    let node = site.node().await;
    assert_eq!(items(&node.get("/subscribers/w/deliveries").await.json["data"]).len(), 2);
    let pulled =
        site.set("PORT", node.port).run(&["subscribers", "pull", "w"]).await.expect(0, &[]);
    let facts: Vec<Value> = pulled.stdout.lines().map(|line| line.parse().unwrap()).collect();
    let of = |subject: &str| column(facts.iter().filter(|fact| fact["subject"] == subject), "/seq");
    assert_eq!((of("odd"), of("even")), (json!([1, 3, 5]), json!([2, 4, 6])));
}
