//! The faults. Each returns once everything that it took away is back.

use std::time::Duration;

use reqwest::Method;
use serde_json::Value;
use tokio::time::{sleep, sleep_until};

use super::rig::{MIN_AGE, Rig};
use crate::support::{events::*, eventually, process::Signal, services::Mongo, until};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillNode,
    StopNode,
    RollingRestart,
    FreezeRelay,
    FreezeConsumer,
    KillConsumer,
    KillMongo,
    KillRabbit,
    /// For longer than retention's `min_age`.
    KillRabbitForLong,
    CutMongo,
    CutRabbit,
    BlackHoleMongo,
    BlackHoleRabbit,
    FiftyReconnects,
    MemoryAlarm,
    KillPrimary,
    KillQueueLeader,
}

impl Rig {
    pub async fn inflict(&mut self, fault: Fault) {
        let lasting = sleep(Duration::from_millis(self.random.u64(200..3000)));
        let any = self.random.usize(..self.nodes.len());
        match fault {
            Fault::KillNode => {
                self.nodes[any].end(Signal::KILL).await;
                self.nodes[any].revive().await;
            }
            Fault::StopNode => self.nodes[any].restart().await,
            Fault::RollingRestart => {
                for node in &mut self.nodes {
                    node.restart().await;
                }
            }
            Fault::FreezeRelay => {
                self.freeze(self.node_that_counts("throughline_facts_relayed_total").await).await
            }
            Fault::FreezeConsumer => self.freeze(self.consumer().await).await,
            Fault::KillConsumer => {
                let consumer = self.consumer().await;
                self.nodes[consumer].end(Signal::KILL).await;
                self.nodes[consumer].revive().await;
            }
            Fault::KillMongo | Fault::KillPrimary => self.kill_the_primary(lasting).await,
            Fault::KillRabbit | Fault::KillQueueLeader => self.kill_a_queues_leader(lasting).await,
            Fault::KillRabbitForLong => self.kill_a_queues_leader(sleep(MIN_AGE * 2)).await,
            Fault::CutMongo | Fault::CutRabbit => {
                let proxy = &self.proxies[usize::from(fault == Fault::CutRabbit)];
                proxy.cut();
                lasting.await;
                proxy.restore();
            }
            Fault::BlackHoleMongo | Fault::BlackHoleRabbit => {
                let proxy = &self.proxies[usize::from(fault == Fault::BlackHoleRabbit)];
                proxy.black_hole();
                // Half of them end before anything has timed out.
                let more = Duration::from_millis(if self.random.bool() {
                    self.random.u64(..5000)
                } else {
                    0
                });
                sleep_until(lasting.deadline() + more).await;
                proxy.restore();
            }
            Fault::FiftyReconnects => self.reconnect_fifty_times().await,
            Fault::MemoryAlarm => self.raise_a_memory_alarm().await,
        }
    }

    async fn consumer(&self) -> usize {
        self.node_that_counts(r#"throughline_stage_seconds_count{stage="queue"}"#).await
    }

    /// The index of a node on which this counter of the stream `main` is rising.
    async fn node_that_counts(&self, series: &str) -> usize {
        eventually(series, async || {
            for (index, node) in self.nodes.iter().enumerate() {
                let before = node.metric(series).await;
                sleep(Duration::from_millis(200)).await;
                if node.metric(series).await > before {
                    return Some(index);
                }
            }
            None
        })
        .await
    }

    /// The others must go on without the node, and it must do no harm when it wakes.
    async fn freeze(&self, index: usize) {
        let holder = &self.nodes[index];
        holder.process.signal(Signal::STOP);
        self.time_to_work_on(self.nodes.iter().filter(|node| node.port != holder.port)).await;
        holder.process.signal(Signal::CONT);
    }

    /// In a cluster, the product must work again while the member is still away.
    async fn kill_the_primary(&self, lasting: tokio::time::Sleep) {
        let members: Vec<_> = self.mongos.iter().collect();
        let primary = members[Mongo::primary(&members).await];
        primary.server.kill();
        lasting.await;
        if members.len() > 1 {
            self.time_to_work_on(self.nodes.iter()).await;
        }
        primary.server.revive();
        until("the member to be back", async || primary.is_member().await).await;
        Mongo::primary(&members).await;
    }

    async fn kill_a_queues_leader(&mut self, lasting: tokio::time::Sleep) {
        let queue = format!(
            "queues/%2f/{}",
            self.random.choice(["events.work", "subscriber.audit"]).unwrap()
        );
        let leader = eventually("the queue's leader", async || {
            let found = self.rabbits[0].manage(Method::GET, &queue, Value::Null).await?;
            self.rabbits.iter().find(|rabbit| found["node"] == rabbit.name)
        })
        .await;
        leader.server.kill();
        lasting.await;
        if self.rabbits.len() > 1 {
            self.time_to_work_on(self.nodes.iter()).await;
        }
        leader.server.revive();
        leader.wait().await;
    }

    /// MongoDB is away throughout, so the same deliveries are in hand at every cut.
    async fn reconnect_fifty_times(&self) {
        self.proxies[0].cut();
        for _ in 0..50 {
            until("the consumers", async || {
                self.proxies[1].open_connections() >= 2 * self.nodes.len()
            })
            .await;
            sleep(Duration::from_millis(150)).await;
            self.proxies[1].cut();
            until("the cut", async || self.proxies[1].open_connections() == 0).await;
            self.proxies[1].restore();
        }
        self.proxies[0].restore();
    }

    async fn raise_a_memory_alarm(&self) {
        let watermark = |fraction| {
            self.rabbits[0].server.run(&["rabbitmqctl", "set_vm_memory_high_watermark", fraction])
        };
        tokio::task::block_in_place(|| watermark("0"));
        let node = &self.nodes[0];
        until("a refusal", async || node.post("/events", app("a")).await.status == 503).await;
        node.wait_until_down("broker", "").await;
        tokio::task::block_in_place(|| watermark("0.6"));
    }
}
