//! `GET /healthz` and `GET /readyz`. They need no key, so they report what is down, but not why.

use std::{collections::BTreeSet, fmt::Display, time::Duration};

use actix_web::{get, web::Data};
use serde::Serialize;
use tokio::time::timeout;
use utoipa::ToSchema;

use super::Observation;
use crate::{
    health::{Component, Fault},
    http::{self, Answer, Problem, Shutdown},
};

const CHECK_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Serialize, ToSchema)]
struct Health {
    status: &'static str,
}

/// Whether the process answers
#[utoipa::path(tag = "node", responses((status = 200, description = "It does", body = Health)))]
#[get("/healthz")]
pub(super) async fn check_alive() -> Answer {
    http::ok(&Health { status: "ok" })
}

/// Whether the node can do all of its work
#[utoipa::path(tag = "node", responses((status = 200, description = "It can", body = Health)))]
#[get("/readyz")]
pub(super) async fn check_ready(
    observation: Data<Observation>,
    shutdown: Data<Shutdown>,
) -> Answer {
    if shutdown.stopping.is_cancelled() {
        return Err(Problem::unavailable("draining: this node is stopping"));
    }
    let faults = observation.faults().await;
    let down: BTreeSet<_> = faults.iter().map(|fault| fault.component).collect();
    let down: Vec<_> = down.into_iter().map(Component::as_str).collect();
    if !down.is_empty() {
        return Err(Problem::unavailable(format!("down: {}", down.join(", "))));
    }
    http::ok(&Health { status: "ready" })
}

impl Observation {
    /// The faults that writes have reported, plus live checks of the store and the broker, in case
    /// one has become unavailable since the last write.
    pub(super) async fn faults(&self) -> Vec<Fault> {
        let (store, broker) = tokio::join!(
            fault_in(Component::Store, self.store.head()),
            fault_in(Component::Broker, self.broker.ready()),
        );
        let mut faults = self.health.faults();
        faults.extend(store.into_iter().chain(broker));
        faults.sort_by_key(|fault| fault.component);
        faults.dedup_by(|a, b| a.component == b.component && a.component != Component::Task);
        faults
    }
}

async fn fault_in<T>(
    component: Component,
    check: impl Future<Output = Result<T, impl Display>>,
) -> Option<Fault> {
    let cause = match timeout(CHECK_TIMEOUT, check).await {
        Ok(outcome) => outcome.err()?.to_string(),
        Err(_) => format!("the {} gave no answer in {CHECK_TIMEOUT:?}", component.as_str()),
    };
    Some(Fault { component, cause })
}
