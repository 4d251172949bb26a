//! `GET /sse`: the same frames as server-sent events.

use std::{convert::Infallible, sync::Arc};

use actix_web::{
    HttpResponse,
    http::{Method, header},
};
use futures_util::StreamExt;

use super::{
    Observation, READ, feed::Position, params, subscription::Subscription, transport::Transport,
};
use crate::http::{Answer, Problem, Request, Route};

const MEDIA_TYPE: &str = "text/event-stream";

pub(super) fn route(this: &Arc<Observation>) -> Route {
    Route::new((Method::GET, "/sse"), READ, this, serve)
        .summary("The live feed, as server-sent events")
        .params(&[params::AFTER, params::LOG])
        .params(&params::FILTERS)
        .answers_with(200, &[MEDIA_TYPE])
}

async fn serve(this: Arc<Observation>, request: Request) -> Answer {
    let (asked, filter) = (Position::of(&request.query)?, params::filter(&request.query)?);
    // A browser reconnects to the same URL, so the header is newer than the query.
    let position = match request.header("last-event-id").filter(|id| !id.is_empty()) {
        Some(id) => {
            parse_id(id).ok_or_else(|| Problem::bad_request("Last-Event-ID must be LOG:SEQ"))?
        }
        None => asked,
    };
    let mut response = HttpResponse::Ok();
    response
        .content_type(MEDIA_TYPE)
        .insert_header((header::CACHE_CONTROL, "no-store"))
        .insert_header(("x-accel-buffering", "no"));
    // Nothing would ever be written, and so the client's leaving would never be noticed.
    if request.http.method() == Method::HEAD {
        return Ok(response.finish());
    }
    let transport = Transport::ServerSentEvents { log: this.tail.log().to_string() };
    let subscription = Subscription::open(this, position, filter, transport).await?;
    let chunks = subscription.into_chunks().map(|chunk| Ok::<_, Infallible>(chunk.bytes));
    Ok(response.streaming(chunks.take_until(request.stopping.cancelled_owned())))
}

fn parse_id(id: &str) -> Option<Position> {
    let (log, seq) = id.split_once(':')?;
    Some(Position { log: Some(log.parse().ok()?), after: Some(params::parse_seq(seq)?) })
}
