//! `POST /inbound/{name}`: webhooks from providers, whose signature stands in for a key.

mod delivery;
mod signature;

use std::sync::Arc;

use actix_web::{
    HttpRequest, post,
    web::{Data, Path},
};
use serde::Serialize;
use utoipa::ToSchema;
use uuid::Uuid;

use super::{Ingestion, request::Idempotency};
use crate::{
    event::{Sender, excerpt},
    features::keys::Access,
    http::{self, Answer, Problem, TraceContext, upload::IncomingBody},
};
use delivery::Delivery;

#[derive(Serialize, ToSchema)]
struct InboundReceipt {
    /// The event's id in the log.
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Uuid>,
    /// Why it was kept as a dead letter instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    parked: Option<String>,
    /// The answer to Slack's check of the URL.
    #[serde(skip_serializing_if = "Option::is_none")]
    challenge: Option<String>,
}

/// Receive a provider's webhook
///
/// It needs no key, but the provider's signature.
#[utoipa::path(
    tag = "events",
    params(("name" = String, Path)),
    request_body = Object,
    responses((status = 200, description = "Kept", body = InboundReceipt)),
)]
#[post("/inbound/{name}")]
pub(super) async fn receive_webhook(
    name: Path<String>,
    trace: TraceContext,
    request: HttpRequest,
    body: IncomingBody,
    ingestion: Data<Ingestion>,
) -> Answer {
    // A node that is draining still accepts it, since GitHub would never send it again.
    let spec = ingestion.inbound.get(&*name);
    let spec =
        spec.ok_or_else(|| Problem::not_found("no inbound webhook of this name is configured"))?;
    let delivery = Delivery::of(name.into_inner(), spec, &request)?;
    let arrival = trace.arrival_from(Arc::new(Sender { is_inbound: true, ..Sender::default() }));
    let (batch, _permit) = ingestion
        .accept(body, Idempotency::default(), arrival, &Access::default(), delivery, false)
        .await?;
    http::ok(&InboundReceipt {
        id: batch.ids.first().copied().flatten(),
        parked: batch.rejected.first().map(|rejected| excerpt(&rejected.to_string(), 300).into()),
        challenge: batch.challenge,
    })
}
