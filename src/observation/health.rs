//! `GET /healthz` and `GET /readyz`. They need no key, so they name what is down, and not why.

use std::{sync::Arc, time::Duration};

use actix_web::http::Method;
use serde::Serialize;
use tokio::time::timeout;
use utoipa::ToSchema;

use super::Observation;
use crate::http::{self, Access, Answer, Problem, Request, Route};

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
    let (store, broker) =
        tokio::join!(timeout(PATIENCE, this.store.head()), timeout(PATIENCE, this.broker.ready()));
    match (matches!(store, Ok(Ok(_))), matches!(broker, Ok(Ok(())))) {
        (true, true) => http::ok(&Health { status: "ready" }),
        (false, true) => Err(Problem::unavailable("down: store")),
        (true, false) => Err(Problem::unavailable("down: broker")),
        (false, false) => Err(Problem::unavailable("down: store, broker")),
    }
}
