//! One connection, which is reopened on demand when it is down.

use std::{ops::Deref, sync::Arc};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use lapin::{
    Channel, Connection, options::ConfirmSelectOptions, protocol::constants::REPLY_SUCCESS,
};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, SemaphorePermit},
};

use super::{Dialer, NOT_FOUND, Namespace, reply_code};
use crate::{broker::BrokerError, runtime::outage::OpenError};

const MAX_CHANNELS: usize = 32;

type Attempt = Shared<BoxFuture<'static, Result<Arc<Connection>, OpenError>>>;

pub(super) struct Link {
    dialer: Arc<Dialer>,
    /// The latest connection attempt, which concurrent callers share.
    attempt: Mutex<Option<Attempt>>,
    idle_channels: Mutex<Vec<Channel>>,
    channel_slots: Semaphore,
    /// Connections belong to the runtime that opens them, and HTTP workers' runtimes end early.
    pub runtime: Handle,
}

impl Link {
    pub fn new(dialer: Dialer) -> Self {
        Self {
            dialer: Arc::new(dialer),
            attempt: Mutex::new(None),
            idle_channels: Mutex::default(),
            channel_slots: Semaphore::new(MAX_CHANNELS),
            runtime: Handle::current(),
        }
    }

    pub fn names(&self) -> &Namespace {
        &self.dialer.addresses.names
    }

    pub async fn connection(&self) -> Result<Arc<Connection>, OpenError> {
        let attempt = {
            let mut attempt = self.attempt.lock();
            attempt.take_if(|attempt| match attempt.clone().now_or_never() {
                Some(outcome) => !outcome.is_ok_and(|connection| connection.status().connected()),
                None => false,
            });
            let dial = || {
                let task = self.runtime.spawn(self.dialer.clone().dial());
                let ended =
                    |error: tokio::task::JoinError| OpenError::Unreachable(error.to_string());
                task.map(move |outcome| outcome.map_err(ended)?).boxed().shared()
            };
            attempt.get_or_insert_with(dial).clone()
        };
        attempt.await
    }

    pub async fn unblocked_connection(&self) -> Result<Arc<Connection>, BrokerError> {
        match self.connection().await? {
            connection if connection.status().blocked() => Err(BrokerError::Unavailable(
                "RabbitMQ has a memory or disk alarm, and takes no messages".into(),
            )),
            connection => Ok(connection),
        }
    }

    /// Borrows a channel in confirm mode for exclusive use. It is closed unless it is given back.
    pub async fn borrow_channel(&self) -> Result<PooledChannel<'_>, BrokerError> {
        let slot = self.channel_slots.acquire().await;
        let slot = slot.map_err(|_| BrokerError::Unavailable("the connection is closed".into()))?;
        let connection = self.unblocked_connection().await?;
        let idle = std::iter::from_fn(|| self.idle_channels.lock().pop());
        let channel = match { idle }.find(|channel| channel.status().connected()) {
            Some(channel) => channel,
            None => {
                let channel = connection.create_channel().await?;
                channel.confirm_select(ConfirmSelectOptions::default()).await?;
                channel
            }
        };
        Ok(PooledChannel { link: self, channel, _slot: slot })
    }

    /// Converts a result. If a queue or an exchange was missing, resets the link, so that the
    /// topology is declared again.
    pub fn check<T>(&self, result: lapin::Result<T>) -> Result<T, BrokerError> {
        if result.as_ref().err().and_then(reply_code) == Some(NOT_FOUND) {
            self.reset();
        }
        Ok(result?)
    }

    /// The next use opens a new connection. The old one stays open as long as its consumers do.
    pub fn reset(&self) {
        self.attempt.lock().take();
        self.idle_channels.lock().clear();
    }

    pub async fn close(&self) {
        self.channel_slots.close();
        let channels = std::mem::take(&mut *self.idle_channels.lock());
        for channel in channels {
            let _ = channel.close(REPLY_SUCCESS, "stopping".into()).await;
        }
        let attempt = self.attempt.lock().take();
        if let Some(Ok(connection)) = attempt.and_then(FutureExt::now_or_never) {
            let _ = connection.close(REPLY_SUCCESS, "stopping".into()).await;
        }
    }
}

pub(super) struct PooledChannel<'a> {
    link: &'a Link,
    channel: Channel,
    _slot: SemaphorePermit<'a>,
}

impl PooledChannel<'_> {
    /// Returns the channel to the pool. It must have nothing in flight.
    pub fn give_back(self) {
        self.link.idle_channels.lock().push(self.channel);
    }
}

impl Deref for PooledChannel<'_> {
    type Target = Channel;

    fn deref(&self) -> &Channel {
        &self.channel
    }
}
