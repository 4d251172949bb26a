//! `GET /sse`: the same frames as server-sent events.

use std::{convert::Infallible, time::Duration};

use actix_web::{HttpRequest, HttpResponse, HttpResponseBuilder, get, http::header, web::Data};
use futures_util::StreamExt;
use garde::Validate;

use super::{
    Observation,
    params::{FilterParams, Position},
    subscription::Subscription,
    transport::Transport,
};
use crate::http::{Answer, Caller, Problem, Query, Shutdown, header_text, scope};

/// The same as the `Retry-After` of a 503.
const RECONNECT_DELAY: Duration = Duration::from_secs(2);

/// The live feed, as server-sent events
#[utoipa::path(
    tag = "feed",
    security(("key" = ["read"])),
    params(
        Position,
        FilterParams,
        ("Last-Event-ID" = Option<String>, Header, nullable = false, description = "LOG:SEQ, in place of `log` and `after`"),
    ),
    responses((status = 200, description = "Frames, without end", body = String, content_type = "text/event-stream")),
)]
#[get("/sse")]
pub(super) async fn follow_sse(
    caller: Caller<scope::Read>,
    Query(position): Query<Position>,
    Query(filter): Query<FilterParams>,
    request: HttpRequest,
    observation: Data<Observation>,
    shutdown: Data<Shutdown>,
) -> Answer {
    // A browser reconnects to the same URL, so the header is newer than the query.
    let position = match header_text(&request, "last-event-id").filter(|id| !id.is_empty()) {
        Some(id) => {
            parse_id(id).ok_or_else(|| Problem::bad_request("Last-Event-ID must be LOG:SEQ"))?
        }
        None => position,
    };
    let transport = Transport::ServerSentEvents { log: observation.tail.log().to_string() };
    let subscription =
        Subscription::open(observation.into_inner(), position, filter.compile(&caller)?, transport)
            .await?;
    let chunks = subscription.into_chunks().map(|chunk| Ok::<_, Infallible>(chunk.bytes));
    let chunks = chunks.take_until(caller.clone().ended());
    Ok(event_stream().streaming(chunks.take_until(shutdown.stopping.clone().cancelled_owned())))
}

/// `EventSource` gives up for good on a 503, but reconnects when a 200 ends. So while the feed is
/// unavailable it is a stream that gives the cause in a comment, and ends at once.
pub fn write_error(request: &HttpRequest, problem: &Problem) -> Option<HttpResponse> {
    (request.path() == "/sse" && problem.status == 503).then(|| {
        let cause = problem.detail.replace(['\r', '\n'], " ");
        event_stream().body(format!(": {cause}\nretry: {}\n\n", RECONNECT_DELAY.as_millis()))
    })
}

fn event_stream() -> HttpResponseBuilder {
    let mut response = HttpResponse::Ok();
    response
        .content_type("text/event-stream")
        .insert_header((header::CACHE_CONTROL, "no-store"))
        .insert_header(("x-accel-buffering", "no"));
    response
}

fn parse_id(id: &str) -> Option<Position> {
    let (log, seq) = id.split_once(':')?;
    let position = Position { log: Some(log.parse().ok()?), after: Some(seq.parse().ok()?) };
    position.validate().is_ok().then_some(position)
}
