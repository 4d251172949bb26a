//! One connection, which is made anew whenever it is needed and down.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use lapin::{
    Channel, Connection, ConnectionProperties, ErrorKind, options::ConfirmSelectOptions,
    protocol::constants::REPLY_SUCCESS, tcp::OwnedTLSConfig, uri::AMQPUri,
};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

use super::declare;
use crate::{
    broker::{BrokerError, topology::Topology},
    outage::OpenError,
};

const CONNECT_DEADLINE: Duration = Duration::from_secs(3);
const DECLARE_DEADLINE: Duration = Duration::from_secs(30);
/// Both ends give a silent connection up after two or three of these. Until the broker does, the
/// deliveries on it reach nobody else. A `heartbeat` in the address overrides it.
const HEARTBEAT_SECONDS: u16 = 2;
const MOST_CHANNELS: usize = 32;

/// The nodes of one cluster.
#[derive(Clone)]
pub struct Addresses {
    uris: Vec<AMQPUri>,
    /// A private CA, as PEM.
    ca: Option<String>,
}

impl Addresses {
    /// The error never repeats an address, which may hold a password.
    pub fn parse<'a>(
        urls: impl IntoIterator<Item = &'a str>,
        ca: Option<String>,
    ) -> Result<Self, OpenError> {
        let uris = urls.into_iter().zip(1..).map(|(url, position)| {
            let mut uri: AMQPUri = url.parse().map_err(|_| {
                OpenError::Refused(format!("address {position} of AMQP_URL is not an AMQP URL"))
            })?;
            uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
            // To AMQP a trailing slash names the empty vhost; to people, the default one.
            if uri.vhost.is_empty() {
                uri.vhost = "/".into();
            }
            Ok(uri)
        });
        Ok(Self { uris: uris.collect::<Result<_, OpenError>>()?, ca })
    }
}

type Attempt = Shared<BoxFuture<'static, Result<Arc<Connection>, OpenError>>>;

pub(super) struct Link {
    dialer: Arc<Dialer>,
    /// Everyone who needs the connection meanwhile shares one attempt at it.
    attempt: Mutex<Option<Attempt>>,
    idle_channels: Mutex<Vec<Channel>>,
    channel_slots: Semaphore,
    /// Connections belong to the runtime that opens them, and HTTP workers' runtimes end early.
    pub runtime: Handle,
}

impl Link {
    pub fn new(purpose: &'static str, addresses: Addresses, topology: Option<Topology>) -> Self {
        Self {
            dialer: Arc::new(Dialer { purpose, addresses, topology, turn: AtomicUsize::new(0) }),
            attempt: Mutex::new(None),
            idle_channels: Mutex::default(),
            channel_slots: Semaphore::new(MOST_CHANNELS),
            runtime: Handle::current(),
        }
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
        let connection = self.connection().await;
        match connection.map_err(|error| BrokerError::Unavailable(error.to_string()))? {
            connection if connection.status().blocked() => Err(BrokerError::Unavailable(
                "RabbitMQ has a memory or disk alarm, and takes no messages".into(),
            )),
            connection => Ok(connection),
        }
    }

    /// A channel in confirm mode, for the borrower alone. Unless it is given back, it is closed.
    pub async fn borrow_channel(&self) -> Result<Borrowed<'_>, BrokerError> {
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
        Ok(Borrowed { link: self, channel, _slot: slot })
    }

    /// Passes a result on, and has the topology declared again if something of it was missing.
    pub fn check<T>(&self, result: lapin::Result<T>) -> Result<T, BrokerError> {
        if result.as_ref().err().and_then(reply_code) == Some(404) {
            self.start_over();
        }
        Ok(result?)
    }

    /// The next use makes a new connection. The old one lasts as long as its consumers do.
    pub fn start_over(&self) {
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

pub(super) struct Borrowed<'a> {
    link: &'a Link,
    channel: Channel,
    _slot: SemaphorePermit<'a>,
}

impl Borrowed<'_> {
    /// Only for a channel with nothing in flight.
    pub fn give_back(self) {
        self.link.idle_channels.lock().push(self.channel);
    }
}

impl Deref for Borrowed<'_> {
    type Target = Channel;

    fn deref(&self) -> &Channel {
        &self.channel
    }
}

struct Dialer {
    purpose: &'static str,
    addresses: Addresses,
    /// Declared on each new connection.
    topology: Option<Topology>,
    /// Each attempt begins at the address after the last one tried.
    turn: AtomicUsize,
}

impl Dialer {
    async fn dial(self: Arc<Self>) -> Result<Arc<Connection>, OpenError> {
        let uris = &self.addresses.uris;
        let mut outcome = Err(OpenError::Refused("AMQP_URL holds no address".into()));
        for _ in uris {
            let uri = &uris[self.turn.fetch_add(1, Relaxed) % uris.len()];
            outcome = self.connect(uri).await.map(Arc::new).map_err(|error| explain(uri, &error));
            if !matches!(outcome, Err(OpenError::Unreachable(_))) {
                break;
            }
        }
        outcome
    }

    async fn connect(&self, uri: &AMQPUri) -> lapin::Result<Connection> {
        let name = format!("throughline {}", self.purpose);
        let connecting = Connection::connect_uri_with_config(
            uri.clone(),
            ConnectionProperties::default().with_connection_name(name.into()),
            OwnedTLSConfig { identity: None, cert_chain: self.addresses.ca.clone() },
            lapin::runtime::default_runtime()?,
        );
        let connection =
            timeout(CONNECT_DEADLINE, connecting).await.map_err(std::io::Error::from)??;
        if let Some(topology) = &self.topology {
            timeout(DECLARE_DEADLINE, declare::all(&connection, topology))
                .await
                .map_err(std::io::Error::from)??;
        }
        Ok(connection)
    }
}

fn reply_code(error: &lapin::Error) -> Option<u16> {
    match error.kind() {
        ErrorKind::ProtocolError(refusal) => Some(refusal.get_id()),
        _ => None,
    }
}

fn explain(uri: &AMQPUri, error: &lapin::Error) -> OpenError {
    let at = format!("RabbitMQ at {}:{}", uri.authority.host, uri.authority.port);
    let fix = match reply_code(error) {
        Some(403) => "Check the user and password in AMQP_URL, and that user's permissions",
        Some(530) => "Check the vhost in AMQP_URL, and that the user may use it",
        Some(406) => {
            "It was declared with other arguments than Throughline's. Drain and delete it, or \
             name a vhost of Throughline's own in AMQP_URL"
        }
        _ if error.to_string().contains("invalid peer certificate") => {
            "Name the CA that signed its certificate in broker.ca_file, and use a host name that \
             the certificate covers"
        }
        _ => return OpenError::Unreachable(format!("{at} is not reachable: {error}")),
    };
    OpenError::Refused(format!("{at} cannot be used: {error}. {fix}"))
}
