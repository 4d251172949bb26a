//! `GET /ws`.

use std::{
    error::Error,
    pin::Pin,
    sync::Arc,
    task::{Poll, ready},
    time::Duration,
};

use actix_web::{
    body::{BodyStream, BoxBody, MessageBody},
    http::Method,
};
use actix_ws::{CloseCode, CloseReason, Closed, Message, MessageStream, Session};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Observation, READ, feed::Position, params, subscription::Subscription, transport::Transport,
};
use crate::http::{Answer, Problem, Request, Route, WEBSOCKET_PROTOCOL};

/// A client from which nothing has come for this many heartbeats is closed.
const SILENT_BEATS: u32 = 4;
/// The close frame is queued at once, unless the client has left many pings or pongs unread.
const CLOSE_PATIENCE: Duration = Duration::from_millis(500);
/// Clients have nothing to say but pings, pongs and closes.
const MOST_FRAME_BYTES: usize = 4096;

pub(super) fn route(this: &Arc<Observation>) -> Route {
    Route::new((Method::GET, "/ws"), READ, this, upgrade)
        .summary("The live feed, as a WebSocket")
        .params(&[params::AFTER, params::LOG])
        .params(&params::FILTERS)
        .answers_with(101, &[])
}

async fn upgrade(this: Arc<Observation>, request: Request) -> Answer {
    let Request { http, body, query, stopping, in_flight } = request;
    let (position, filter, heartbeat) =
        (Position::of(&query)?, params::filter(&query)?, this.heartbeat);
    let (response, session, incoming) =
        actix_ws::handle_with_protocols(&http, body, &[WEBSOCKET_PROTOCOL]).map_err(|error| {
            Problem::bad_request(format!(
                "this route is a WebSocket, and /sse is plain HTTP: {error}"
            ))
        })?;
    let subscription = Subscription::open(this, position, filter, Transport::WebSocket).await?;
    let incoming = incoming.max_frame_size(MOST_FRAME_BYTES);
    actix_web::rt::spawn(in_flight.track_future(control(session, incoming, heartbeat, stopping)));
    Ok(response.map_body(|_, control| BodyStream::new(interleave(control, subscription)).boxed()))
}

/// The session's pings, pongs and close, between the frames of the feed. It ends with the close.
fn interleave(
    mut control: BoxBody,
    subscription: Subscription,
) -> impl Stream<Item = Result<Bytes, Box<dyn Error>>> {
    let (mut chunks, mut is_within_frame) = (Box::pin(subscription.into_chunks()), false);
    stream::poll_fn(move |cx| {
        if !is_within_frame && let Poll::Ready(frames) = Pin::new(&mut control).poll_next(cx) {
            return Poll::Ready(frames);
        }
        Poll::Ready(Some(match ready!(chunks.poll_next_unpin(cx)) {
            Some(chunk) => {
                is_within_frame = chunk.ends_within_frame;
                Ok(chunk.bytes)
            }
            None => Err("a frame cannot be finished".into()),
        }))
    })
}

async fn control(
    session: Session,
    incoming: MessageStream,
    heartbeat: Duration,
    stopping: CancellationToken,
) {
    let reason = tokio::select! {
        Err(Closed) = send_pings(session.clone(), heartbeat) => return,
        reason = listen(incoming, session.clone(), heartbeat * SILENT_BEATS) => reason,
        () = stopping.cancelled() => Some((CloseCode::Away, "this node is stopping: resume with after").into()),
    };
    let _ = timeout(CLOSE_PATIENCE, session.close(reason)).await;
}

async fn send_pings(mut session: Session, heartbeat: Duration) -> Result<(), Closed> {
    loop {
        sleep(heartbeat).await;
        session.ping(b"").await?;
    }
}

/// Returns the reason to close with.
async fn listen(
    mut incoming: MessageStream,
    mut session: Session,
    silence: Duration,
) -> Option<CloseReason> {
    let mut ping: Option<Bytes> = None;
    loop {
        let next = async {
            if let Some(bytes) = ping.take() {
                session.pong(&bytes).await.ok()?;
            }
            incoming.recv().await
        };
        match timeout(silence, next).await {
            Err(_) => {
                return Some(
                    (CloseCode::Again, "no heartbeat came back: resume with after").into(),
                );
            }
            Ok(None) => return None,
            Ok(Some(Err(_))) => return Some(CloseCode::Protocol.into()),
            Ok(Some(Ok(Message::Close(reason)))) => return reason,
            Ok(Some(Ok(Message::Ping(bytes)))) => ping = Some(bytes),
            Ok(Some(Ok(_))) => {}
        }
    }
}
