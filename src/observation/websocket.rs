//! `GET /ws`.

use std::{
    error::Error,
    pin::Pin,
    task::{Poll, ready},
    time::Duration,
};

use actix_web::{
    HttpRequest,
    body::{BodyStream, BoxBody, MessageBody},
    get,
    web::{Data, Payload},
};
use actix_ws::{CloseCode, CloseReason, Closed, Message, MessageStream, Session};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Observation,
    params::{FilterParams, Position},
    subscription::Subscription,
    transport::Transport,
};
use crate::{
    features::keys::Access,
    http::{Answer, Caller, Problem, Query, Shutdown, WEBSOCKET_PROTOCOL, scope},
};

/// A client that has sent nothing for this many heartbeats is disconnected.
const MAX_SILENT_HEARTBEATS: u32 = 4;
/// The close frame is queued at once, unless the client has left many pings or pongs unread.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);
/// Clients only send pings, pongs and close frames.
const MAX_FRAME_BYTES: usize = 4096;

/// The live feed, as a WebSocket
#[utoipa::path(
    tag = "feed",
    security(("key" = ["read"])),
    params(Position, FilterParams),
    responses((status = 101, description = "Frames follow as text messages")),
)]
#[get("/ws")]
pub(super) async fn follow_websocket(
    caller: Caller<scope::Read>,
    Query(position): Query<Position>,
    Query(filter): Query<FilterParams>,
    request: HttpRequest,
    body: Payload,
    observation: Data<Observation>,
    shutdown: Data<Shutdown>,
) -> Answer {
    let filter = filter.compile(&caller)?;
    let handshake = actix_ws::handle_with_protocols(&request, body, &[WEBSOCKET_PROTOCOL]);
    let (response, session, incoming) = handshake.map_err(|error| {
        Problem::bad_request(format!("this route is a WebSocket, and /sse is plain HTTP: {error}"))
    })?;
    let (heartbeat, observation) = (observation.heartbeat, observation.into_inner());
    let subscription =
        Subscription::open(observation, position, filter, Transport::WebSocket).await?;
    let incoming = incoming.max_frame_size(MAX_FRAME_BYTES);
    let controlling =
        control(session, incoming, heartbeat, caller.clone(), shutdown.stopping.clone());
    actix_web::rt::spawn(shutdown.in_flight.track_future(controlling));
    Ok(response.map_body(|_, control| BodyStream::new(interleave(control, subscription)).boxed()))
}

/// Merges the session's control frames (ping, pong, close) between the frames of the feed. The
/// stream ends after the close.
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
    access: Access,
    stopping: CancellationToken,
) {
    let reason = tokio::select! {
        Err(Closed) = send_pings(session.clone(), heartbeat) => return,
        reason = listen(incoming, session.clone(), heartbeat * MAX_SILENT_HEARTBEATS) => reason,
        () = access.ended() => Some((CloseCode::Policy, "the key is revoked or has expired").into()),
        () = stopping.cancelled() => Some((CloseCode::Away, "this node is stopping: resume with after").into()),
    };
    let _ = timeout(CLOSE_TIMEOUT, session.close(reason)).await;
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
    idle_timeout: Duration,
) -> Option<CloseReason> {
    let mut ping: Option<Bytes> = None;
    loop {
        let next = async {
            if let Some(bytes) = ping.take() {
                session.pong(&bytes).await.ok()?;
            }
            incoming.recv().await
        };
        match timeout(idle_timeout, next).await {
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
