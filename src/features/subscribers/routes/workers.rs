//! The routes that a pulling worker calls.

use std::{sync::Arc, time::Duration};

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
            fact::json_array,
            progress::{Blame, Failure},
            pull::Receipt,
            subscriber::{Origin, Subscriber},
        },
    },
    http::{
        Answer, Caller, Departure, JsonBody, PageSize, Problem, Query, ResponseBudget, Shutdown,
        scope,
    },
};

const MAX_WAIT: Duration = Duration::from_secs(60);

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
    data: Vec<Fact<'a>>,
    /// Null if there are no facts.
    #[schema(required)]
    receipt: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct PullReceipt {
    receipt: String,
}

impl Subscribers {
    /// Finds a pull subscriber that the key may use, and returns it with its `ack_timeout`.
    async fn find_pulled(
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

    async fn settle(
        &self,
        name: &str,
        access: &Access,
        receipt: &str,
        failure: Option<Failure>,
    ) -> Answer {
        let (subscriber, _) = self.find_pulled(name, access).await?;
        let loan = receipt.strip_prefix(&format!("{}-", subscriber.id().simple()));
        if let Some(Ok(loan)) = loan.map(str::parse)
            && subscriber.settle_loan(loan, failure).await? == Receipt::Taken
        {
            return Ok(HttpResponse::NoContent().finish());
        }
        Err(conflict("this receipt is no longer valid: its facts have gone to another worker"))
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
    let body = {
        let data = json_array(&facts.iter().map(|fact| &fact.json).collect::<Vec<_>>());
        [r#"{"data":"#, &data, r#","receipt":"#, &json::to_string(&receipt), "}"].concat()
    };
    // The answer counts against the subscriber's share until the response budget has room for it.
    let _memory: Vec<_> = facts.into_iter().filter_map(|fact| fact.memory.clone()).collect();
    responses
        .into_inner()
        .send(HttpResponse::Ok().content_type(ContentType::json()).body(body))
        .await
}

/// Say that the pulled facts are done
#[utoipa::path(
    tag = "subscribers",
    security(("key" = ["consume"])),
    params(("name" = String, Path)),
    request_body = PullReceipt,
    responses((status = 204, description = "They will not come again")),
)]
#[post("/subscribers/{name}/ack")]
pub(super) async fn ack_facts(
    caller: Caller<scope::Consume>,
    name: Path<String>,
    JsonBody(PullReceipt { receipt }): JsonBody<PullReceipt>,
    subscribers: Data<Subscribers>,
) -> Answer {
    subscribers.settle(&name, &caller, &receipt, None).await
}

/// Give the pulled facts back
#[utoipa::path(
    tag = "subscribers",
    security(("key" = ["consume"])),
    params(("name" = String, Path)),
    request_body = PullReceipt,
    responses((status = 204, description = "They will come again")),
)]
#[post("/subscribers/{name}/nack")]
pub(super) async fn nack_facts(
    caller: Caller<scope::Consume>,
    name: Path<String>,
    JsonBody(PullReceipt { receipt }): JsonBody<PullReceipt>,
    subscribers: Data<Subscribers>,
) -> Answer {
    subscribers
        .settle(&name, &caller, &receipt, Some(Failure::new(Blame::Nack, "a worker gave it back")))
        .await
}
