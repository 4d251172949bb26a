//! Keeps connections within the limit on open files.
//!
//! At that limit a server can only leave new connections hanging in the listen queue, and its store
//! and broker cannot reconnect either. So a little below it, a new connection is refused at once.

use std::{any::Any, net::Shutdown, os::fd::AsRawFd, sync::Arc};

use actix_web::{dev::Extensions, rt::net::TcpStream};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::SockRef;
use tokio::sync::Semaphore;

use super::{Departure, Problem};
use crate::runtime::outage::LogThrottle;

/// Linux's default ceiling, used when the hard limit is "unlimited".
const MAX_FILES: u64 = 1 << 20;
/// For the store, the broker, webhooks, and the connections that are being refused.
const RESERVED_FILES: usize = 256;

/// Raises the soft limit on open files, which is often 1,024, to the hard one.
pub fn raise_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    let highest = limit.maximum.unwrap_or(MAX_FILES);
    if limit.current.is_some_and(|current| current < highest) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(highest), ..limit });
    }
}

pub(super) struct Connections {
    limit: usize,
    /// How many more may be accepted, only to be refused.
    overflow: usize,
    open: Arc<Semaphore>,
    refusal: String,
    refused: Counter,
    log_throttle: Mutex<LogThrottle>,
}

impl Connections {
    pub fn new(refused: Counter) -> Self {
        let files =
            getrlimit(Resource::Nofile).current.unwrap_or(MAX_FILES).min(MAX_FILES) as usize;
        let reserved = RESERVED_FILES.min(files / 2);
        let problem = Problem::unavailable("this node has as many connections as it can open");
        let problem = crate::event::json::to_string(&problem);
        Self {
            limit: files - reserved,
            overflow: reserved / 4,
            open: Arc::new(Semaphore::new(files - reserved)),
            refusal: format!(
                "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 2\r\n\
                 content-type: application/problem+json\r\ncontent-length: {}\r\n\r\n{problem}",
                problem.len()
            ),
            refused,
            log_throttle: Mutex::default(),
        }
    }

    /// How many connections the server may hold at once. Beyond that it waits for a refused one to
    /// close.
    pub fn max_accepted(&self) -> usize {
        self.limit + self.overflow
    }

    /// Takes a slot for a new connection, or refuses it. The slot is stored in `extensions`, which
    /// lives as long as the connection.
    pub fn admit(&self, stream: &dyn Any, extensions: &mut Extensions) {
        let Some(socket) = stream.downcast_ref::<TcpStream>().map(SockRef::from) else { return };
        let Ok(slot) = self.open.clone().try_acquire_owned() else {
            let _ = socket.send(self.refusal.as_bytes());
            let _ = socket.shutdown(Shutdown::Both);
            self.refused.inc();
            if self.log_throttle.lock().is_due() {
                tracing::error!(
                    open = self.limit,
                    "refusing connections: raise the hard limit on open files"
                );
            }
            return;
        };
        extensions.insert(slot);
        extensions.insert(Departure(Some(socket.as_raw_fd())));
        // The kernel would otherwise take megabytes for each client that has stopped reading.
        #[cfg(target_os = "linux")]
        let _ = socket.set_tcp_notsent_lowat(256 << 10);
    }
}
