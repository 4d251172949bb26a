//! Tells a long request that its client has left.
//!
//! actix goes on with a handler whose client has closed its side. That is right for a sender that
//! does not wait for its answer, so it is not turned off for the whole server.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    os::fd::RawFd,
    time::Duration,
};

use actix_web::{FromRequest, HttpRequest, dev::Payload};
use nix::sys::socket::{MsgFlags, recv};

use super::Problem;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The connection owns its handler, so the socket is open for as long as the handler has this.
#[derive(Clone, Copy)]
pub struct Departure(pub(super) Option<RawFd>);

impl Departure {
    /// Drops `work` if the client leaves before it is done.
    pub async fn or<T>(self, work: impl Future<Output = Result<T, Problem>>) -> Result<T, Problem> {
        let is_closed =
            |socket| recv(socket, &mut [0], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT) == Ok(0);
        let left = async {
            loop {
                tokio::time::sleep(POLL_INTERVAL).await;
                if self.0.is_some_and(is_closed) {
                    return Problem::bad_request(
                        "the client has closed its side of the connection",
                    );
                }
            }
        };
        tokio::select! {
            done = work => done,
            problem = left => Err(problem),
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
