//! The proof of the promise: the real binary under load and under faults, and then a reconciliation.

mod bulk;
mod dashboard;
mod history;
mod inflict;
mod load;
mod loss;
mod pressure;
mod rig;
mod upgrade;
mod workers;

use inflict::Fault::{self, *};
use rig::{Layout, Rig};

use crate::support::site::alone;

/// `FAULT_SEED` gives the same faults other moments and lengths, and the soak another order.
fn seed() -> u64 {
    std::env::var("FAULT_SEED").map_or(1, |seed| seed.parse().expect("FAULT_SEED must be a number"))
}

async fn survives(layout: Layout, faults: impl IntoIterator<Item = Fault>) {
    survives_with_bulk(layout, faults, 1).await;
}

async fn survives_with_bulk(layout: Layout, faults: impl IntoIterator<Item = Fault>, batches: u64) {
    let _alone = alone().await;
    println!("{layout:?}, seed {}", seed());
    let mut rig = Rig::start(layout, seed()).await;
    rig.suffer(faults, batches).await;
    rig.reconcile().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_embedded_node_loses_nothing_to_kill_or_sigterm() {
    survives(Layout::Embedded, [KillNode, StopNode].repeat(4)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn three_nodes_keep_the_order_through_kills_restarts_and_a_frozen_consumer() {
    let faults = [KillConsumer, StopNode, FreezeConsumer, RollingRestart, FreezeRelay];
    survives(Layout::Services(3), faults).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn three_competing_nodes_lose_nothing_to_kills_restarts_or_a_frozen_relay() {
    survives(Layout::Competing(3), [KillNode, StopNode, KillNode, RollingRestart, FreezeRelay])
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_lost_when_a_service_dies_or_raises_an_alarm() {
    survives(
        Layout::Services(1),
        [KillMongo, KillRabbit, KillRabbitForLong, MemoryAlarm, KillNode, StopNode],
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_lost_when_connections_are_cut_or_go_silent() {
    survives(
        Layout::Services(2),
        [CutMongo, CutRabbit, BlackHoleMongo, BlackHoleRabbit, FiftyReconnects],
    )
    .await;
}

mod soak {
    use super::*;

    fn shuffled(counts: &[(Fault, usize)]) -> Vec<Fault> {
        let mut faults: Vec<_> =
            counts.iter().flat_map(|(fault, count)| vec![*fault; *count]).collect();
        fastrand::Rng::with_seed(seed()).shuffle(&mut faults);
        faults
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "part of the soak: see docs/testing.md"]
    async fn embedded() {
        survives_with_bulk(Layout::Embedded, shuffled(&[(KillNode, 700), (StopNode, 200)]), 10)
            .await;
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "part of the soak: see docs/testing.md"]
    async fn three_nodes() {
        let faults = shuffled(&[
            (KillNode, 25),
            (KillConsumer, 15),
            (FreezeConsumer, 8),
            (StopNode, 15),
            (RollingRestart, 5),
            (FreezeRelay, 6),
            (KillMongo, 6),
            (KillRabbit, 6),
            (KillRabbitForLong, 8),
            (CutMongo, 10),
            (CutRabbit, 10),
            (BlackHoleMongo, 8),
            (BlackHoleRabbit, 8),
            (FiftyReconnects, 1),
            (MemoryAlarm, 3),
        ]);
        survives_with_bulk(Layout::Services(3), faults, 8).await;
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "part of the soak: see docs/testing.md"]
    async fn clusters() {
        survives(
            Layout::Clusters,
            shuffled(&[(KillPrimary, 6), (KillQueueLeader, 6), (KillNode, 4)]),
        )
        .await;
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "part of the soak: see docs/testing.md"]
    async fn a_million_events_pass_a_client_that_has_stopped_reading() {
        use crate::support::site::{Kind, Site};
        let _alone = alone().await;
        for kind in [Kind::Embedded, Kind::Services] {
            super::pressure::pass_a_stalled_client(Site::new(kind).await, 1_000_000, 0).await;
        }
    }
}
