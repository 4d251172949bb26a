//! The routes by which a worker answers for the facts that it has pulled.

use std::time::Duration;

use actix_web::{
    HttpResponse, post,
    web::{Data, Path},
};
use serde::Deserialize;
use utoipa::ToSchema;

use crate::{
    event::{Refusal, Seq},
    features::{
        keys::Access,
        subscribers::{
            Subscribers,
            actions::conflict,
            answers::{Request, Verdict},
            progress::{Blame, Failure, Refused},
            quotes::short_quote,
        },
    },
    http::{Answer, Caller, JsonBody, scope},
};

const MAX_DELAY: Duration = Duration::from_hours(7 * 24);
/// A pull has no more facts than this.
const MAX_SEQS: usize = 1000;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct PullReceipt {
    receipt: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Ack {
    receipt: String,
    /// The facts that are meant. By default, all of the receipt's facts that are still open.
    seqs: Option<Vec<u64>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Nack {
    receipt: String,
    /// The facts that are meant. By default, all of the receipt's facts that are still open.
    seqs: Option<Vec<u64>>,
    /// Its first KiB shows in the delivery log and in a dead letter.
    error: Option<String>,
    /// The facts come again after this time, such as 10m, of up to 7 days. It is no failure.
    #[serde(default, with = "humantime_serde")]
    #[schema(value_type = Option<String>)]
    delay: Option<Duration>,
    /// The facts are parked at once, with the reason `rejected`.
    park: Option<bool>,
}

impl Nack {
    fn verdict(&self) -> Result<Verdict, Refusal> {
        let quote = self.error.as_deref().and_then(short_quote);
        let failure = match (self.delay, self.park == Some(true)) {
            (Some(_), true) => return Err(Refusal::invalid("/delay", "cannot be given with park")),
            (Some(delay), _) if delay > MAX_DELAY => {
                return Err(Refusal::invalid("/delay", "must be at most 7 days"));
            }
            (Some(delay), _) => return Ok(Verdict::Delayed(delay, quote)),
            (None, true) => Failure::new(Blame::Rejected, "a worker rejected it"),
            (None, false) => Failure::new(Blame::Nack, "a worker gave it back"),
        };
        Ok(Verdict::Failed(Failure { quote, ..failure }))
    }
}

fn settle(seqs: Option<Vec<Seq>>, verdict: Verdict) -> Result<Request, Refusal> {
    if seqs.as_ref().is_some_and(|seqs| seqs.len() > MAX_SEQS) {
        return Err(Refusal::invalid("/seqs", format!("must have at most {MAX_SEQS} seqs")));
    }
    Ok(Request::Settle { seqs, verdict })
}

impl Subscribers {
    async fn answer(&self, name: &str, access: &Access, receipt: &str, request: Request) -> Answer {
        let (subscriber, _) = self.find_pulled(name, access).await?;
        let loan = receipt.strip_prefix(&format!("{}-", subscriber.id().simple()));
        let reply = match loan.and_then(|loan| loan.parse().ok()) {
            Some(loan) => subscriber.answer(loan, request).await?,
            None => Err(Refused::Expired),
        };
        let Err(refused) = reply else { return Ok(HttpResponse::NoContent().finish()) };
        Err(match refused {
            Refused::Expired => conflict(
                "this receipt is no longer valid: its facts are settled, or have gone to another worker",
            ),
            Refused::NotInLoan(seq) => {
                Refusal::invalid("/seqs", format!("has {seq}, which is not of this receipt")).into()
            }
            Refused::Contradicted(seq) => {
                conflict(&format!("fact {seq} has already been answered the other way"))
            }
            Refused::Overtakes(seq) => conflict(&format!(
                "fact {seq} must follow an earlier fact that is not done, so nothing was acked"
            )),
        })
    }
}

/// Say that pulled facts are done
#[utoipa::path(
    tag = "subscribers",
    security(("key" = ["consume"])),
    params(("name" = String, Path)),
    request_body = Ack,
    responses((status = 204, description = "They will not come again")),
)]
#[post("/subscribers/{name}/ack")]
pub(super) async fn ack_facts(
    caller: Caller<scope::Consume>,
    name: Path<String>,
    JsonBody(Ack { receipt, seqs }): JsonBody<Ack>,
    subscribers: Data<Subscribers>,
) -> Answer {
    subscribers.answer(&name, &caller, &receipt, settle(seqs, Verdict::Done)?).await
}

/// Give pulled facts back: as failed, for later, or to be parked
#[utoipa::path(
    tag = "subscribers",
    security(("key" = ["consume"])),
    params(("name" = String, Path)),
    request_body = Nack,
    responses((status = 204, description = "They will come again, or are parked")),
)]
#[post("/subscribers/{name}/nack")]
pub(super) async fn nack_facts(
    caller: Caller<scope::Consume>,
    name: Path<String>,
    JsonBody(nack): JsonBody<Nack>,
    subscribers: Data<Subscribers>,
) -> Answer {
    let verdict = nack.verdict()?;
    subscribers.answer(&name, &caller, &nack.receipt, settle(nack.seqs, verdict)?).await
}

/// Ask for more time for pulled facts
#[utoipa::path(
    tag = "subscribers",
    security(("key" = ["consume"])),
    params(("name" = String, Path)),
    request_body = PullReceipt,
    responses((status = 204, description = "The ack_timeout has started again")),
)]
#[post("/subscribers/{name}/extend")]
pub(super) async fn extend_receipt(
    caller: Caller<scope::Consume>,
    name: Path<String>,
    JsonBody(PullReceipt { receipt }): JsonBody<PullReceipt>,
    subscribers: Data<Subscribers>,
) -> Answer {
    subscribers.answer(&name, &caller, &receipt, Request::Extend).await
}
