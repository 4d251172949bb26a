//! Sends a webhook a sample fact, outside the log and the order.

use std::sync::Arc;

use actix_web::{
    post,
    web::{Data, Path},
};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::time::Instant;
use utoipa::ToSchema;
use uuid::Uuid;

use crate::{
    config::HandlerSpec,
    event::{
        Draft, Fact,
        json::{self, Json},
        time,
    },
    features::subscribers::{
        Subscribers,
        actions::conflict,
        fact::Outgoing,
        webhook::{Connection, failure_of, start_of_body},
    },
    http::{self, Answer, Caller, JsonBody, Problem, scope},
};

const SAMPLE_TYPE: &str = "throughline.test";

/// The sample's payload can be chosen, for a webhook whose `body` needs certain members.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Sample {
    #[schema(value_type = Option<Value>)]
    payload: Option<Box<RawValue>>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct SampleResult {
    #[schema(required)]
    status: Option<u16>,
    duration_ms: u64,
    /// Null if the receiver has taken the sample.
    #[schema(required)]
    error: Option<String>,
    /// The first KiB of the receiver's answer.
    #[schema(required)]
    response: Option<String>,
}

/// A sample has the seq 0 in a log of its own, so no receiver takes it for a repeat.
fn sample_fact(payload: &Json) -> serde_json::Result<Outgoing> {
    let log = Uuid::new_v4();
    let entry = Draft::own(Uuid::now_v7(), time::now(), SAMPLE_TYPE, payload)?.entry;
    let json = Fact::new(log, &entry).to_json();
    Ok(Outgoing { log, seq: 0, subject: None, traceparent: None, json, memory: None })
}

/// Send a webhook a signed sample now, even if it is disabled
#[utoipa::path(
    tag = "subscribers",
    security(("key" = ["admin"])),
    params(("name" = String, Path)),
    request_body = Option<Sample>,
    responses((status = 200, description = "How the request went", body = SampleResult)),
)]
#[post("/subscribers/{name}/test")]
pub(super) async fn test_webhook(
    _: Caller<scope::Admin>,
    name: Path<String>,
    JsonBody(sample): JsonBody<Option<Sample>>,
    subscribers: Data<Subscribers>,
) -> Answer {
    let subscriber = subscribers.find(&name).await?;
    let HandlerSpec::Webhook(spec) = &subscriber.spec.handler else {
        return Err(conflict("this subscriber's handler is not webhook"));
    };
    let given = sample.and_then(|sample| sample.payload);
    let payload = given.as_ref().map_or("{}", |payload| payload.get());
    let payload = subscribers.catalog.compact(json::read(payload.as_bytes())?)?;
    let fact = sample_fact(&payload.view().to_owned()).map_err(Problem::bad_request)?;
    let started = Instant::now();
    let sent = subscriber.webhook(spec).send(&[Arc::new(fact)], Connection::New).await;
    let duration_ms = started.elapsed().as_millis() as u64;
    let (status, failure, response) = match sent {
        Ok(answer) => {
            (Some(answer.status().as_u16()), failure_of(&answer), start_of_body(answer).await)
        }
        Err(failure) => (None, Some(failure), None),
    };
    http::ok(&SampleResult {
        status,
        duration_ms,
        error: failure.map(|failure| failure.cause),
        response,
    })
}
