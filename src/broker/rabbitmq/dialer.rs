//! Makes a connection to any node of the cluster, and declares the topology on it.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use lapin::{Connection, ConnectionProperties, uri::AMQPUri};
use tokio::time::timeout;

use super::{Owner, PRECONDITION_FAILED, declare, owner::Claim, reply_code, transport};
use crate::{broker::topology::Topology, outage::OpenError};

const CONNECT_DEADLINE: Duration = Duration::from_secs(3);
const DECLARE_DEADLINE: Duration = Duration::from_secs(30);
/// Both ends give a silent connection up after two or three of these. Until the broker does, the
/// deliveries on it reach nobody else. A `heartbeat` in the address overrides it.
const HEARTBEAT_SECONDS: u16 = 2;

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

    pub(super) fn vhost(&self) -> &str {
        self.uris.first().map_or("/", |uri| &uri.vhost)
    }
}

pub(super) struct Dialer {
    purpose: &'static str,
    addresses: Addresses,
    topology: Option<Topology>,
    owner: Option<Owner>,
    /// Each attempt begins at the address after the last one tried.
    turn: AtomicUsize,
    has_declared: AtomicBool,
}

impl Dialer {
    pub fn new(purpose: &'static str, addresses: Addresses) -> Self {
        let (turn, has_declared) = Default::default();
        Self { purpose, addresses, topology: None, owner: None, turn, has_declared }
    }

    /// Has each new connection claim the vhost and declare the topology.
    pub fn declaring(self, topology: Topology, owner: Option<Owner>) -> Self {
        Self { topology: Some(topology), owner, ..self }
    }

    pub async fn dial(self: Arc<Self>) -> Result<Arc<Connection>, OpenError> {
        let uris = &self.addresses.uris;
        let mut outcome = Err(OpenError::Refused("AMQP_URL holds no address".into()));
        for _ in uris {
            outcome = self.connect(&uris[self.turn.fetch_add(1, Relaxed) % uris.len()]).await;
            if !matches!(outcome, Err(OpenError::Unreachable(_))) {
                break;
            }
        }
        outcome
    }

    async fn connect(&self, uri: &AMQPUri) -> Result<Arc<Connection>, OpenError> {
        let name = format!("throughline {}", self.purpose);
        let properties = ConnectionProperties::default().with_connection_name(name.into());
        let connecting = transport::connect(uri.clone(), properties, self.addresses.ca.clone());
        let prepare = async {
            let connection =
                timeout(CONNECT_DEADLINE, connecting).await.map_err(io::Error::from)??;
            let declaring = timeout(DECLARE_DEADLINE, self.declare(&connection));
            Ok((declaring.await.map_err(io::Error::from)??, connection))
        };
        match prepare.await.map_err(|error| explain(uri, &error))? {
            (Claim::Taken, _) => Err(Owner::refusal(&uri.vhost)),
            (_, connection) => Ok(Arc::new(connection)),
        }
    }

    async fn declare(&self, connection: &Connection) -> lapin::Result<Claim> {
        let claim = match &self.owner {
            Some(owner) => owner.claim(connection).await?,
            None => Claim::New,
        };
        let Some(topology) = self.topology.as_ref().filter(|_| claim != Claim::Taken) else {
            return Ok(claim);
        };
        let has_declared = self.has_declared.load(Relaxed);
        let missing = match has_declared || claim == Claim::Ours {
            true => declare::missing(connection, topology, has_declared).await?,
            false => Vec::new(),
        };
        declare::all(connection, topology).await?;
        self.has_declared.store(true, Relaxed);
        for name in missing {
            tracing::error!(name, "restored a queue that had been deleted, without its messages");
        }
        Ok(claim)
    }
}

fn explain(uri: &AMQPUri, error: &lapin::Error) -> OpenError {
    let at = format!("RabbitMQ at {}:{}", uri.authority.host, uri.authority.port);
    let fix = match reply_code(error) {
        Some(403) => "Check the user and password in AMQP_URL, and that user's permissions",
        Some(530) => "Check the vhost in AMQP_URL, and that the user may use it",
        Some(PRECONDITION_FAILED) => {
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
