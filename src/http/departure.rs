//! Tells a long request that its client has left.
//!
//! actix goes on with a handler whose client has closed its side. That is right for a sender that
//! does not wait for its answer, so it is not turned off for the whole server.

use std::{
    convert::Infallible,
    future::{Ready, poll_fn, ready},
    os::fd::RawFd,
    task::{Context, Poll},
    time::Duration,
};

use actix_web::{FromRequest, HttpRequest, dev::Payload};
use nix::sys::socket::{MsgFlags, recv};
use tokio::time::{sleep, timeout};

use super::Problem;

/// A client that closes its side right after its request still gets an answer that is this quick.
const GRACE: Duration = Duration::from_millis(100);
/// actix wakes a handler when its socket closes. The timer is for a socket that actix is not reading.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// The connection owns its handler, so the socket is open for as long as the handler has this.
#[derive(Clone, Copy)]
pub struct Departure(pub(super) Option<RawFd>);

impl Departure {
    /// Drops `work` if the client leaves before it is done.
    pub async fn or<T>(self, work: impl Future<Output = Result<T, Problem>>) -> Result<T, Problem> {
        let is_closed =
            |socket| recv(socket, &mut [0], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT) == Ok(0);
        let left = async {
            sleep(GRACE).await;
            let is_gone = |_: &mut Context<'_>| {
                if self.0.is_some_and(is_closed) { Poll::Ready(()) } else { Poll::Pending }
            };
            while timeout(CHECK_INTERVAL, poll_fn(is_gone)).await.is_err() {}
            Problem::bad_request("the client has closed its side of the connection")
        };
        tokio::select! {
            biased;
            problem = left => Err(problem),
            done = work => done,
        }
    }
}

impl FromRequest for Departure {
    type Error = Infallible;
    type Future = Ready<Result<Self, Infallible>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(Ok(request.conn_data().copied().unwrap_or(Self(None))))
    }
}
