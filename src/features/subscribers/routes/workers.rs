//! The route by which a worker takes facts.

use std::{fmt::Write, sync::Arc, time::Duration};

use actix_web::{
    HttpResponse,
    http::header::ContentType,
    post,
    web::{Data, Path},
};
use garde::Validate;
use serde::Deserialize;
use tokio::time::Instant;
use utoipa::{IntoParams, ToSchema};

use crate::{
    config::HandlerSpec,
    event::{Fact, json},
    features::{
        keys::Access,
        subscribers::{
            Subscribers,
            actions::conflict,
            fact::Outgoing,
            subscriber::{Origin, Subscriber},
        },
    },
    http::{Answer, Caller, Departure, PageSize, Problem, Query, ResponseBudget, Shutdown, scope},
};

const MAX_WAIT: Duration = Duration::from_secs(60);
/// An answer is allocated with this much room for each fact's attempt, and for the receipt.
const ATTEMPT_BYTES: usize = 24;
const RECEIPT_BYTES: usize = 80;

#[derive(Deserialize, Validate, IntoParams)]
#[into_params(parameter_in = Query)]
struct PullWait {
    /// A time of up to 60s to wait for facts, such as 20s
    #[serde(default, with = "humantime_serde")]
    #[garde(inner(custom(at_most_a_minute)))]
    #[param(value_type = Option<String>)]
    wait: Option<Duration>,
}

fn at_most_a_minute(wait: &Duration, (): &()) -> garde::Result {
    if *wait > MAX_WAIT { Err(garde::Error::new("is too long")) } else { Ok(()) }
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the answer, which is joined from ready JSON")]
struct PulledFacts<'a> {
    data: Vec<PulledFact<'a>>,
    /// Null if there are no facts.
    #[schema(required)]
    receipt: Option<String>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the answer, which is joined from ready JSON")]
struct PulledFact<'a> {
    #[serde(flatten)]
    fact: Fact<'a>,
    /// How often workers have got this fact, counting this time.
    attempt: u32,
}

impl Subscribers {
    /// Finds a pull subscriber that the key may use, and returns it with its `ack_timeout`.
    pub(super) async fn find_pulled(
        &self,
        name: &str,
        access: &Access,
    ) -> Result<(Arc<Subscriber>, Duration), Problem> {
        let found = match self.find(name).await {
            Err(problem) if problem.status >= 500 => return Err(problem),
            found => found,
        };
        access.check_subscriber(
            name,
            found.as_ref().ok().map(|found| &found.spec.selection.filter),
        )?;
        let subscriber = found?;
        match subscriber.spec.handler {
            _ if subscriber.origin == Origin::Orphaned => {
                Err(conflict("this subscriber has left the configuration file"))
            }
            HandlerSpec::Pull { ack_timeout } => Ok((subscriber, ack_timeout)),
            _ => Err(conflict("this subscriber's handler is not pull")),
        }
    }
}

/// Take the next facts, until they are acked, nacked or time out
#[utoipa::path(
    tag = "subscribers",
    security(("key" = ["consume"])),
    params(("name" = String, Path), PageSize, PullWait),
    responses((status = 200, description = "The facts, oldest first", body = PulledFacts)),
)]
#[post("/subscribers/{name}/pull")]
pub(super) async fn pull_facts(
    caller: Caller<scope::Consume>,
    name: Path<String>,
    Query(PageSize { limit }): Query<PageSize>,
    Query(PullWait { wait }): Query<PullWait>,
    departure: Departure,
    subscribers: Data<Subscribers>,
    responses: Data<ResponseBudget>,
    shutdown: Data<Shutdown>,
) -> Answer {
    let (deadline, stopping) = (Instant::now() + wait.unwrap_or_default(), &shutdown.stopping);
    let pulling = async {
        loop {
            let (subscriber, ack_timeout) = subscribers.find_pulled(&name, &caller).await?;
            if !subscriber.is_active() {
                let changed = stopping.run_until_cancelled(subscriber.replaced.cancelled());
                let _ = tokio::time::timeout_at(deadline, changed).await;
            } else if let Some(pulled) =
                subscriber.pull(limit, ack_timeout, deadline, stopping, &caller).await?
            {
                let receipt = format!("{}-{}", subscriber.id().simple(), pulled.loan);
                return Ok::<_, Problem>((pulled.facts, Some(receipt)));
            }
            // A subscriber that was changed meanwhile may have facts that can go at once.
            let is_over = Instant::now() >= deadline && !subscriber.replaced.is_cancelled();
            if is_over || stopping.is_cancelled() {
                return Ok((Vec::new(), None));
            }
        }
    };
    let (facts, receipt) = tokio::select! {
        pulled = departure.or(pulling) => pulled?,
        () = caller.clone().ended() => return Err(Problem::unauthorized("this key is revoked or has expired")),
    };
    let body = body_of(&facts, receipt);
    // The answer counts against the subscriber's share until the response budget has room for it.
    let _memory: Vec<_> = facts.into_iter().filter_map(|(fact, _)| fact.memory.clone()).collect();
    responses
        .into_inner()
        .send(HttpResponse::Ok().content_type(ContentType::json()).body(body))
        .await
}

/// Writes each fact's JSON with one more member, `attempt`.
fn body_of(facts: &[(Arc<Outgoing>, u32)], receipt: Option<String>) -> String {
    let bytes: usize = facts.iter().map(|(fact, _)| fact.json.len() + ATTEMPT_BYTES).sum();
    let mut body = String::with_capacity(bytes + RECEIPT_BYTES) + r#"{"data":["#;
    for (index, (fact, attempt)) in facts.iter().enumerate() {
        let members = fact.json.trim_end().strip_suffix('}').unwrap_or(&fact.json);
        body.extend([if index > 0 { "," } else { "" }, members]);
        let _ = write!(body, r#","attempt":{attempt}}}"#);
    }
    body + r#"],"receipt":"# + &json::to_string(&receipt) + "}"
}
