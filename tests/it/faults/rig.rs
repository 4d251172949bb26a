//! Nodes on services of their own, under load, with a lever for each fault.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::join_all;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    Fault,
    bulk::{self, Bulk},
    history::History,
    load::{Load, Sent},
    workers::{self, Workers},
};
use crate::support::{
    client::Reply,
    events::*,
    node::Node,
    proxy::Proxy,
    receiver::Receiver,
    services::{Mongo, Rabbit, Services},
    site::Site,
    until,
};

/// Retention runs throughout, and trims as early as it can be told to.
pub const MIN_AGE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub enum Layout {
    Embedded,
    /// This many nodes, behind a proxy to one MongoDB and one to one RabbitMQ.
    Services(usize),
    /// The same, with `worker.competing`.
    Competing(usize),
    /// Two nodes, on three members of each.
    Clusters,
}

pub struct Rig {
    pub nodes: Vec<Node>,
    is_competing: bool,
    load: Load,
    bulk: Bulk,
    receiver: Receiver,
    by_subject: Receiver,
    workers: Workers,
    _site: Site,
    /// To MongoDB, and to RabbitMQ.
    pub proxies: Vec<Proxy>,
    pub mongos: Vec<Mongo>,
    pub rabbits: Vec<Rabbit>,
    pub random: fastrand::Rng,
    recoveries: BTreeMap<Fault, Vec<Duration>>,
}

impl Rig {
    pub async fn start(layout: Layout, seed: u64) -> Self {
        let (mut site, receiver, mut proxies) = (Site::embedded(), Receiver::start(), Vec::new());
        let (by_subject, of_bulk) = (Receiver::start(), Receiver::start());
        site.configure(&format!(
            "retention = {{ max_age = '5s', min_age = '{MIN_AGE:?}' }}\nsubscribers.audit.bindings = ['#']\n{}{}{}{}",
bulk::settings(&of_bulk),
            Receiver::subscriber(receiver.port, "hook", ""),
            Receiver::subscriber(by_subject.port, "subjects", "ordered = 'subject'\nbatch = 5"),
            workers::SETTINGS,
        ));
        let (count, mongos, rabbits) = match layout {
            Layout::Embedded => (1, Vec::new(), Vec::new()),
            Layout::Services(count) | Layout::Competing(count) => {
                let Services { mongo, rabbit } = Services::start().await;
                proxies = vec![Proxy::to(mongo.port).await, Proxy::to(rabbit.port).await];
                site.use_services(
                    mongo.uri_through(proxies[0].port),
                    rabbit.url_through(proxies[1].port, "%2f"),
                );
                (count, vec![mongo], vec![rabbit])
            }
            Layout::Clusters => {
                let (mongos, rabbits) = tokio::join!(Mongo::cluster(), Rabbit::cluster());
                let hosts: Vec<_> =
                    mongos.iter().map(|mongo| format!("localhost:{}", mongo.port)).collect();
                let urls: Vec<_> =
                    rabbits.iter().map(|rabbit| rabbit.url_through(rabbit.port, "%2f")).collect();
                site.use_services(
                    format!("mongodb://{}/?replicaSet=rs0", hosts.join(",")),
                    urls.join(","),
                );
                site.set("THROUGHLINE__WORKER__TAKEOVER_TIMEOUT", "10s");
                (2, mongos, rabbits)
            }
        };
        let is_competing = matches!(layout, Layout::Competing(_));
        site.set("THROUGHLINE__WORKER__COMPETING", is_competing);
        let nodes = join_all((0..count).map(|_| site.node())).await;
        for node in &nodes {
            until("the second stream", async || node.stream("bulk").is_ready().await).await;
        }
        let clients: Vec<_> = nodes.iter().map(|node| (**node).clone()).collect();
        let bulk = Bulk::start(&clients, of_bulk);
        let (workers, load) = (Workers::start(&clients, seed), Load::start(clients, seed));
        let random = fastrand::Rng::with_seed(seed);
        Self {
            nodes,
            is_competing,
            load,
            bulk,
            receiver,
            by_subject,
            workers,
            _site: site,
            proxies,
            mongos,
            rabbits,
            random,
            recoveries: BTreeMap::new(),
        }
    }

    /// Inflicts each fault at a random moment, and times the recovery: from the services' return
    /// until every node takes, stores, streams and broadcasts again.
    /// Around each, the second stream gets so many `batches`.
    pub async fn suffer(&mut self, faults: impl IntoIterator<Item = Fault>, batches: u64) {
        for (fault, number) in faults.into_iter().zip(1..) {
            // Retention does nothing on a node that has not been up for `min_age`.
            if number % 50 == 0 {
                sleep(MIN_AGE + Duration::from_secs(2)).await;
            }
            self.bulk.send_more(batches, self.random.u64(..batches)).await;
            sleep(Duration::from_millis(self.random.u64(..500 / batches))).await;
            self.inflict(fault).await;
            let took = self.time_to_work().await;
            self.recoveries.entry(fault).or_default().push(took);
        }
    }

    async fn time_to_work(&self) -> Duration {
        self.time_to_work_on(self.nodes.iter()).await
    }

    /// How long until an event sent to each of the nodes is on its feed, and at the webhook.
    pub async fn time_to_work_on(&self, nodes: impl Iterator<Item = &Node>) -> Duration {
        let started = Instant::now();
        join_all(nodes.map(async |node| {
            let mut seq = None;
            until("a probe to be stored", async || {
                let request = node
                    .request(reqwest::Method::POST, "/events?wait=true")
                    .body(app("probe").to_string());
                seq = Reply::try_of(request.timeout(Duration::from_millis(500)))
                    .await
                    .ok()
                    .and_then(|r| r.json["seq"].as_u64());
                seq.is_some()
            })
            .await;
            let seq = seq.unwrap();
            let frame = node.feed(&format!("after={}", seq - 1)).await.news().await.unwrap();
            assert_eq!(frame["data"]["seq"], seq);
            until("its fact", async || self.receiver.has_taken(seq)).await;
        }))
        .await;
        started.elapsed()
    }

    /// Ends the load, reconciles, and reports.
    pub async fn reconcile(mut self) {
        let Sent { accepted, resent_late, in_order } = self.load.finish().await;
        self.bulk.reconcile(&self.nodes).await;
        for node in &self.nodes {
            node.wait_for_stat("/queueDepth", 0).await;
        }
        self.time_to_work().await;
        let node = &self.nodes[0];
        let head = node.stats().await["head"].as_u64().unwrap();
        until("the readers to reach the head, and retention too", async || {
            self.load.feed.lock().last() == Some(&head)
                && self.receiver.has_taken(head)
                && node.get("/audit?limit=1").await.json["data"][0]["seq"] == head
                && node.get("/events?after=0&limit=1").await.json["gap"]["to"] == head - 1
        })
        .await;

        for name in ["subjects", "workers"] {
            node.wait_for_stat(&format!("/subscribers/{name}/cursor"), head).await;
        }
        let calls = self.by_subject.calls("subjects");
        let pushed = calls.iter().flat_map(|call| call.facts()).map(workers::delivered).collect();

        // The audit has outlived the entries, and stands for the log.
        let log: Vec<_> = (node.pages("/audit?limit=1000&after", "0").await.iter())
            .map(|fact| (fact["seq"].as_u64().unwrap(), fact["id"].as_str().unwrap().to_owned()))
            .collect();
        let stats = join_all(self.nodes.iter().map(|node| node.stats())).await;
        let by_type = |stats: &Value| {
            stats["eventTypeDistribution"]
                .as_object()
                .unwrap()
                .values()
                .filter_map(Value::as_u64)
                .sum()
        };
        let dead_letters =
            node.pages("/dead-letters?after", &uuid::Uuid::nil().to_string()).await.len();
        let history = History {
            accepted,
            resent_late,
            in_order: if self.is_competing { Vec::new() } else { in_order },
            log,
            feed: self.load.feed.lock().clone(),
            subscribers: [("hook".into(), self.receiver.taken("hook"))].into(),
            by_subject: [
                ("subjects".into(), pushed),
                ("workers".into(), self.workers.handled.lock().clone()),
            ]
            .into(),
            dead_letters,
            totals: stats
                .iter()
                .map(|stats| (stats["totalProcessed"].as_u64().unwrap(), by_type(stats)))
                .collect(),
        };
        assert_eq!(history.breaches(), [""; 0]);
        assert!(!history.accepted.is_empty());
        assert!(self.nodes.iter().all(|node| !node.output().contains("panicked")));

        let repeats = history.subscribers["hook"].len() as u64 - head;
        println!(
            "{} accepted, {} of them resent after min_age, {head} entries, {repeats} repeated facts, no breach",
            history.accepted.len(),
            history.resent_late.len(),
        );
        for (fault, times) in &mut self.recoveries {
            times.sort();
            println!(
                "  {fault:?}: {} times, recovery median {:.2?}, worst {:.2?}",
                times.len(),
                times[times.len() / 2],
                times[times.len() - 1]
            );
        }
    }
}
