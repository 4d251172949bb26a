//! `GET /healthz` and `GET /readyz`. They need no key, so they report what is down, but not why.

use std::{cmp::Reverse, collections::BTreeSet, fmt::Display, time::Duration};

use actix_web::{get, web::Data};
use bytesize::ByteSize;
use futures_util::future::{OptionFuture, join_all};
use garde::Validate;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use utoipa::{IntoParams, ToSchema};

use super::{Observation, Overview};
use crate::{
    http::{self, Answer, NamedStream, Problem, Query, Shutdown},
    runtime::health::{Component, Fault},
    storage::log::retention::Hold,
};

const CHECK_TIMEOUT: Duration = Duration::from_secs(2);
/// One stream that hangs must not make a probe of the node time out.
const GLANCE_TIMEOUT: Duration = Duration::from_millis(500);
/// A store that is down must not make its own fault slow to report.
const HOLDS_TIMEOUT: Duration = Duration::from_millis(200);
const MAX_NAMED_HOLDS: usize = 3;

#[derive(Serialize, ToSchema)]
struct Health {
    status: &'static str,
    /// The streams that this node cannot serve.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    down: Vec<String>,
}

/// Whether the process answers
#[utoipa::path(tag = "node", responses((status = 200, description = "It does", body = Health)))]
#[get("/healthz")]
pub(super) async fn check_alive() -> Answer {
    http::ok(&Health { status: "ok", down: Vec::new() })
}

/// What a node is to be ready for.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Work {
    #[default]
    All,
    /// Accepting events, which needs the broker and not the store.
    Ingest,
}

#[derive(Deserialize, Validate, IntoParams)]
#[garde(allow_unvalidated)]
#[into_params(parameter_in = Query)]
struct ReadyFor {
    /// One of all or ingest, which asks only whether events are accepted
    #[serde(default, rename = "for")]
    #[param(inline)]
    work: Work,
}

/// Whether the node can do its work
///
/// With several streams, it is enough that one works. Ask under `/streams/NAME` for just that one.
#[utoipa::path(tag = "node", params(ReadyFor), responses((status = 200, description = "It can", body = Health)))]
#[get("/readyz")]
pub(super) async fn check_ready(
    NamedStream(named): NamedStream,
    Query(ReadyFor { work }): Query<ReadyFor>,
    observation: Data<Observation>,
    overview: Data<dyn Overview>,
    shutdown: Data<Shutdown>,
) -> Answer {
    if shutdown.stopping.is_cancelled() {
        return Err(Problem::unavailable("draining: this node is stopping"));
    }
    if let (None, streams @ [_, _, ..]) = (named, &*overview.streams()) {
        let check = async |(name, stream): &(&str, _)| {
            (!is_ready_now(*stream, work).await).then(|| name.to_string())
        };
        let down: Vec<_> =
            join_all(streams.iter().map(check)).await.into_iter().flatten().collect();
        if down.len() < streams.len() {
            return http::ok(&Health {
                status: if down.is_empty() { "ready" } else { "degraded" },
                down,
            });
        }
    }
    let faults = observation.faults(work).await;
    let down: BTreeSet<_> = faults.iter().map(|fault| fault.component).collect();
    let down: Vec<_> = down.into_iter().map(Component::as_str).collect();
    if !down.is_empty() {
        return Err(Problem::unavailable(format!("down: {}", down.join(", "))));
    }
    http::ok(&Health { status: "ready", down: Vec::new() })
}

pub(super) async fn is_ready_now(stream: Option<&Observation>, work: Work) -> bool {
    let Some(stream) = stream else { return false };
    timeout(GLANCE_TIMEOUT, stream.faults(work)).await.is_ok_and(|faults| faults.is_empty())
}

impl Observation {
    /// The faults that writes have reported, plus live checks of the store and the broker, in case
    /// one has become unavailable since the last write.
    pub(super) async fn faults(&self, work: Work) -> Vec<Fault> {
        let store = (work == Work::All).then(|| fault_in(Component::Store, self.store.head()));
        let (store, broker) = tokio::join!(
            OptionFuture::from(store),
            fault_in(Component::Broker, self.broker.ready())
        );
        let mut faults = self.health.faults();
        faults.extend(store.flatten().into_iter().chain(broker));
        faults.retain(|fault| work == Work::All || fault.component.refuses_senders());
        faults.sort_by_key(|fault| fault.component);
        faults.dedup_by(|a, b| a.component == b.component && a.component != Component::Task);
        if let Some(fault) = faults.iter_mut().find(|fault| fault.component == Component::Store)
            && let Ok(Ok(holds)) = timeout(HOLDS_TIMEOUT, Hold::load_all(&*self.store)).await
        {
            fault.cause += &describe_holds(holds.into_values().collect());
        }
        faults
    }
}

/// If the store is full, deleting one of these subscribers may be the only way to make room.
fn describe_holds(mut holds: Vec<Hold>) -> String {
    holds.sort_by_key(|hold| Reverse(hold.bytes));
    let describe = |Hold { name, bytes, .. }: &Hold| {
        format!(
            ". Retention keeps about {} that the subscriber {name} is still owed",
            ByteSize(*bytes)
        )
    };
    holds.iter().take(MAX_NAMED_HOLDS).map(describe).collect()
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
