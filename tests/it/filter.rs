//! One filter gives the same entries on the history, the feed and the command line.

use serde_json::{Value, json};

use crate::support::{events::*, site::Site};

crate::on_both_backends!(
    prefixes_and_where_select_the_same_in_history_and_on_a_feed_that_catches_up
);
crate::on_backend!(embedded: a_filter_that_cannot_match_is_refused);

const TYPES: &str = "[types.'invoice.paid']\n[types.'invoice.sent']\n[types.invoices]";

fn encoded(query: &[(&str, &str)]) -> String {
    url::form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish()
}

async fn prefixes_and_where_select_the_same_in_history_and_on_a_feed_that_catches_up(
    mut site: Site,
) {
    let mut node = site.configure(TYPES).node().await;
    let invoices = || {
        let totals = [
            ("invoice.paid", json!(250)),
            ("invoice.sent", json!(5.5)),
            ("invoices", json!("n/a")),
        ];
        Value::from_iter(totals.map(|(name, total)| event(name, json!({ "total": total }))))
    };
    for events in [invoices(), apps(4500), invoices()] {
        node.store(events).await;
    }
    node.restart().await;
    for (filter, wanted) in [
        (&[("type", "invoice.*")][..], json!([1, 2, 4504, 4505])),
        (&[("type", "invoices*"), ("type", "invoice.paid")], json!([1, 3, 4504, 4506])),
        (&[("where", "event.payload.total > 100")], json!([1, 4504])),
        (
            &[("type", "inv*"), ("where", "event.payload.total in [5.5, 'n/a']")],
            json!([2, 3, 4505, 4506]),
        ),
    ] {
        let query = encoded(filter);
        assert_eq!(
            column(&node.pages(&format!("/events?{query}&after"), "0").await, "/seq"),
            wanted,
            "{query}"
        );
        let mut feed = node.feed(&format!("{query}&after=0")).await;
        assert_eq!(column(&feed.entries(items(&wanted).len()).await, "/seq"), wanted, "{query}");
    }

    let mut live =
        node.feed(&encoded(&[("type", "invoice.*"), ("where", "event.payload.total < 9")])).await;
    node.store(invoices()).await;
    assert_eq!(live.seq().await, Ok(4508));
}

async fn a_filter_that_cannot_match_is_refused(mut site: Site) {
    let node = site.node().await;
    for (name, value, words) in [
        ("type", "*.paid", "*"),
        ("where", "total > 1", "begin with event"),
        ("where", "event.", "line 1"),
    ] {
        for path in ["/events", "/sse"] {
            node.get(&format!("{path}?{}", encoded(&[(name, value)]))).await.problem(400, words);
        }
        site.set("PORT", node.port)
            .run(&["tail", &format!("--{name}"), value])
            .await
            .expect(1, &[words]);
    }
    site.configure("[types.'a*b']").run(&["check"]).await.expect(78, &["*"]);
}
