//! Nodes on services of their own, under load, with a lever for each fault.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::join_all;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    Fault,
    history::History,
    load::{Load, name_of},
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

/// From the services' return until every node takes, stores, streams and broadcasts again.
const RECOVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub enum Layout {
    Embedded,
    /// This many nodes, behind a proxy to one MongoDB and one to one RabbitMQ.
    Services(usize),
    /// Two nodes, on three members of each.
    Clusters,
}

pub struct Rig {
    pub nodes: Vec<Node>,
    load: Load,
    receiver: Receiver,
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
        site.configure(&format!(
            "subscribers.audit.bindings = ['#']\n{}",
            Receiver::subscriber(receiver.port, "hook", "")
        ));
        let (count, mongos, rabbits) = match layout {
            Layout::Embedded => (1, Vec::new(), Vec::new()),
            Layout::Services(count) => {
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
                (2, mongos, rabbits)
            }
        };
        let nodes = join_all((0..count).map(|_| site.node())).await;
        // RabbitMQ can lose what it confirmed for a quorum queue that is under a second old.
        sleep(Duration::from_secs(1)).await;
        let load = Load::start(nodes.iter().map(|node| (**node).clone()).collect(), seed);
        let random = fastrand::Rng::with_seed(seed);
        Self {
            nodes,
            load,
            receiver,
            _site: site,
            proxies,
            mongos,
            rabbits,
            random,
            recoveries: BTreeMap::new(),
        }
    }

    /// Inflicts each fault at a random moment, and holds the product to its recovery.
    pub async fn suffer(&mut self, faults: impl IntoIterator<Item = Fault>) {
        for fault in faults {
            sleep(Duration::from_millis(self.random.u64(..500))).await;
            self.inflict(fault).await;
            let took = self.time_to_work().await;
            assert!(took < RECOVERY, "{fault:?} took {took:?} to recover from");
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
            let (probe, mut seq) = (app("probe").to_string(), None);
            until("a probe to be stored", async || {
                let request =
                    node.request(reqwest::Method::POST, "/events?wait=true").body(probe.clone());
                seq = Reply::try_of(request.timeout(Duration::from_millis(500)))
                    .await
                    .ok()
                    .and_then(|r| r.json["seq"].as_u64());
                seq.is_some()
            })
            .await;
            let seq = seq.unwrap();
            assert_eq!(node.feed(&format!("after={}", seq - 1)).await.seq().await, Ok(seq));
            until("its fact", async || self.receiver.has_taken(seq)).await;
        }))
        .await;
        started.elapsed()
    }

    /// Ends the load, reconciles, and reports.
    pub async fn reconcile(mut self) {
        let accepted = self.load.accepted().await;
        for node in &self.nodes {
            node.wait_for_stat("/queueDepth", 0).await;
        }
        self.time_to_work().await;
        let node = &self.nodes[0];
        let log: Vec<_> = node
            .log()
            .await
            .iter()
            .map(|entry| (entry["seq"].as_u64().unwrap(), name_of(&entry["raw"])))
            .collect();
        let head = log.last().unwrap().0;
        until("the readers to reach the head", async || {
            self.load.feed.lock().last() == Some(&head)
                && node.get("/audit?limit=1").await.json["data"][0]["seq"] == head
        })
        .await;

        let audit = node
            .pages("/audit?limit=1000&after", "0")
            .await
            .iter()
            .map(|fact| fact["seq"].as_u64().unwrap())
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
            log,
            feed: self.load.feed.lock().clone(),
            subscribers: [("hook".into(), self.receiver.taken("hook")), ("audit".into(), audit)]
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
            "{} accepted, {head} entries, {repeats} repeated facts, no breach",
            history.accepted.len()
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
