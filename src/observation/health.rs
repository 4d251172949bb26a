//! `GET /healthz` and `GET /readyz`. They need no key, so they name what is down, and not why.

use std::{collections::BTreeSet, fmt::Display, sync::Arc, time::Duration};

use actix_web::http::Method;
use serde::Serialize;
use tokio::time::timeout;
use utoipa::ToSchema;

use super::Observation;
use crate::{
    health::{Component, Fault},
    http::{self, Access, Answer, Problem, Request, Route},
};

const PATIENCE: Duration = Duration::from_secs(2);

pub(super) fn routes(this: &Arc<Observation>) -> Vec<Route> {
    vec![
        Route::new((Method::GET, "/healthz"), Access::Public, this, alive)
            .summary("Whether the process answers")
            .answers::<Health>(200),
        Route::new((Method::GET, "/readyz"), Access::Public, this, ready)
            .summary("Whether the node can do all of its work")
            .answers::<Health>(200),
    ]
}

#[derive(Serialize, ToSchema)]
struct Health {
    status: &'static str,
}

async fn alive(_: Arc<Observation>, _: Request) -> Answer {
    http::ok(&Health { status: "ok" })
}

async fn ready(this: Arc<Observation>, request: Request) -> Answer {
    if request.stopping.is_cancelled() {
        return Err(Problem::unavailable("draining: this node is stopping"));
    }
    let down: BTreeSet<_> = this.faults().await.iter().map(|fault| fault.component).collect();
    let down: Vec<_> = down.into_iter().map(Component::as_str).collect();
    match down.is_empty() {
        true => http::ok(&Health { status: "ready" }),
        false => Err(Problem::unavailable(format!("down: {}", down.join(", ")))),
    }
}

impl Observation {
    /// What writes have met, and a service that has gone away since the last of them.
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
    let cause = match timeout(PATIENCE, check).await {
        Ok(outcome) => outcome.err()?.to_string(),
        Err(_) => format!("the {} gave no answer in {PATIENCE:?}", component.as_str()),
    };
    Some(Fault { component, cause })
}
