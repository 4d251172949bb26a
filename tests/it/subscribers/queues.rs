//! The subscribers that are fed by a queue: retries, panics and the drain.

use std::{collections::HashMap, sync::Arc};

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::json;
use throughline::{
    app::{App, Handlers},
    features::outbox::{Failure, Handler, HandlerOptions, Received, audit::Audit},
};
use tokio_util::sync::CancellationToken;

use crate::{
    records::order,
    support::{client::Client, events::*, process::free_port, site::Site, until},
};

crate::on_both_backends!(
    a_retry_keeps_its_place_or_goes_through_a_delay_queue_and_keeps_its_count,
    a_handlers_panic_is_parked_after_one_attempt,
    at_the_drain_deadline_a_notification_is_left_and_an_audit_line_is_written,
);

/// Fails the first fact every time.
#[derive(Default)]
struct Picky(Mutex<Vec<u64>>);

#[async_trait]
impl Handler for Picky {
    async fn handle(&self, facts: &[Received]) -> Result<(), Failure> {
        self.0.lock().extend(facts.iter().map(|fact| fact.header.seq));
        if facts[0].header.seq == 1 { Err(Failure::Failed("no".into())) } else { Ok(()) }
    }
}

/// The hold is shorter than a delay, so the ordered delivery is given back between its attempts.
async fn a_retry_keeps_its_place_or_goes_through_a_delay_queue_and_keeps_its_count(mut site: Site) {
    let mut config = "broker.max_hold = '150ms'\n".to_owned();
    for (name, ordered) in [("ordered", true), ("any", false)] {
        config += &format!(
            "[subscribers.{name}]\nhandler = 'log'\nbindings = ['#']\nordered = {ordered}\n\
             retry = {{ max_retries = 2, initial_delay = '1s' }}\n"
        );
    }
    let picky = HashMap::from(["ordered", "any"].map(|name| (name, Arc::new(Picky::default()))));
    let handlers = picky.iter().map(|(name, handler)| (*name, handler.clone() as _)).collect();
    let (node, stop) = start(site.configure(&config), handlers).await;
    node.store(apps(2)).await;
    assert_eq!(column(&node.wait_for_letters(2).await, "/attempts"), json!([3, 3]));
    until("the second fact", async || *picky["ordered"].0.lock() == [1, 1, 1, 2]).await;
    assert_eq!(picky["any"].0.lock()[2..], [1, 1]);
    stop().await;
}

/// A handler that notes each fact, and then does as its script says.
struct Scripted<F> {
    seen: Mutex<Vec<u64>>,
    script: F,
    options: HandlerOptions,
}

#[async_trait]
impl<F, Done> Handler for Scripted<F>
where
    F: Fn(u64) -> Done + Send + Sync,
    Done: Future<Output = ()> + Send,
{
    async fn handle(&self, facts: &[Received]) -> Result<(), Failure> {
        for fact in facts {
            self.seen.lock().push(fact.header.seq);
            (self.script)(fact.header.seq).await;
        }
        Ok(())
    }

    fn options(&self) -> HandlerOptions {
        self.options
    }
}

fn scripted<F>(options: HandlerOptions, script: F) -> Arc<Scripted<F>> {
    Arc::new(Scripted { seen: Mutex::default(), script, options })
}

/// The composition root in this process, since no setting gives a node a faulty handler.
async fn start(
    site: &mut Site,
    handlers: Vec<(&str, Arc<dyn Handler>)>,
) -> (Client, impl AsyncFnOnce() + use<>) {
    let handlers: Handlers =
        handlers.into_iter().map(|(name, handler)| (name.into(), handler)).collect();
    let shutdown = CancellationToken::new();
    let app = App::start(&site.set("PORT", free_port()).setup(), handlers, shutdown.clone())
        .await
        .unwrap();
    let (client, running) = (Client::new(app.address().port(), None), tokio::spawn(app.run()));
    (client, async move || {
        shutdown.cancel();
        running.await.unwrap().unwrap();
    })
}

async fn a_handlers_panic_is_parked_after_one_attempt(mut site: Site) {
    let faulty = scripted(HandlerOptions::default(), async |seq| assert!(seq != 1, "a bug"));
    let (node, stop) = start(&mut site, vec![("notifications", faulty.clone())]).await;
    node.store(json!([critical(), critical()])).await;
    let letter = node.wait_for_letters(1).await.remove(0);
    assert_eq!(
        json!([letter["reason"], letter["attempts"], letter["error"]]),
        json!(["defect", 1, "panicked: a bug"])
    );
    until("the next fact", async || *faulty.seen.lock() == [1, 2]).await;
    stop().await;
}

async fn at_the_drain_deadline_a_notification_is_left_and_an_audit_line_is_written(mut site: Site) {
    let backend = site.backend().await;
    let audit_options =
        Audit { store: backend.store.clone(), lineage: backend.tail.lineage().clone() }.options();
    backend.store.close().await;

    // The audit line is let go only once the notification has been dropped, at the deadline.
    let (dropped, written) = (CancellationToken::new(), CancellationToken::new());
    let (on_drop, on_write) = (dropped.clone(), written.clone());
    let stuck = scripted(HandlerOptions::default(), move |_| {
        let guard = on_drop.clone().drop_guard();
        async move { (std::future::pending::<()>().await, guard).0 }
    });
    let slow = scripted(audit_options, move |_| {
        let (dropped, written) = (dropped.clone(), on_write.clone());
        async move {
            dropped.cancelled().await;
            written.cancel();
        }
    });
    site.configure("lifecycle.drain = '2s'");
    let (node, stop) =
        start(&mut site, vec![("notifications", stuck.clone()), ("audit", slow.clone())]).await;
    node.put("/records/order/1", order(1)).await.expect(200);
    until("both to have it in hand", async || {
        stuck.seen.lock().len() + slow.seen.lock().len() == 2
    })
    .await;
    stop().await;
    assert!(written.is_cancelled());

    let next = site.node().await;
    next.put("/records/order/1", order(2)).await.expect(200);
    assert_eq!(column(&next.wait_for_logged("notification", 2).await, "/seq"), json!([1, 2]));
    until("only the new fact to be audited", async || {
        column(&next.pages("/audit?after", "0").await, "/seq") == json!([2])
    })
    .await;
}
