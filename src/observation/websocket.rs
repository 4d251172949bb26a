//! `GET /ws`.

use std::{sync::Arc, time::Duration};

use actix_web::http::Method;
use actix_ws::{CloseCode, CloseReason, Closed, Message, MessageStream, Session};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Observation, READ, feed::Position, params, subscription::Subscription};
use crate::http::{Answer, Problem, Request, Route, WEBSOCKET_PROTOCOL};

/// A client from which nothing has come for this many heartbeats is closed.
const SILENT_BEATS: u32 = 4;
/// How long the close frame waits behind what such a client has not read.
const CLOSE_PATIENCE: Duration = Duration::from_mins(30);
const CLOSE_PATIENCE_WHEN_STOPPING: Duration = Duration::from_millis(500);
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
    let subscription = Subscription::open(this, position, filter).await?;
    let incoming = incoming.max_frame_size(MOST_FRAME_BYTES);
    actix_web::rt::spawn(in_flight.track_future(serve(
        subscription,
        session,
        incoming,
        heartbeat,
        stopping,
    )));
    Ok(response)
}

/// A send waits for as long as the client does not read, so everything else runs beside it.
async fn serve(
    subscription: Subscription,
    session: Session,
    incoming: MessageStream,
    heartbeat: Duration,
    stopping: CancellationToken,
) {
    let reason = tokio::select! {
        Err(Closed) = send_frames(subscription, session.clone()) => return,
        Err(Closed) = send_pings(session.clone(), heartbeat) => return,
        reason = listen(incoming, session.clone(), heartbeat * SILENT_BEATS) => reason,
        () = stopping.cancelled() => Some((CloseCode::Away, "this node is stopping: resume with after").into()),
    };
    let stopped = async {
        stopping.cancelled().await;
        sleep(CLOSE_PATIENCE_WHEN_STOPPING).await;
    };
    tokio::select! {
        _ = timeout(CLOSE_PATIENCE, session.close(reason)) => {}
        () = stopped => {}
    }
}

async fn send_frames(mut subscription: Subscription, mut session: Session) -> Result<(), Closed> {
    loop {
        for frame in subscription.next().await {
            session.text(frame.text).await?;
        }
    }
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
    let mut ping: Option<bytes::Bytes> = None;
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
