//! Connects to any node of the cluster, and declares the topology on the connection.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use lapin::{Connection, ConnectionProperties, ErrorKind, uri::AMQPUri};
use tokio::time::timeout;

use super::{
    Addresses, Owner, PRECONDITION_FAILED, declare, is_over_limit, owner::Claim, reply_code,
    transport,
};
use crate::{
    broker::topology::{Topology, WORK_QUEUE},
    runtime::outage::OpenError,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const DECLARE_TIMEOUT: Duration = Duration::from_secs(30);
/// RabbitMQ is reported to lose confirmed messages if it is killed while their queue is younger.
const NEW_QUEUE_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Dialer {
    purpose: &'static str,
    pub addresses: Addresses,
    topology: Option<Topology>,
    owner: Option<Owner>,
    /// Each attempt begins at the address after the last one tried.
    next_address: AtomicUsize,
    has_declared: Arc<AtomicBool>,
}

impl Dialer {
    pub fn new(purpose: &'static str, addresses: Addresses) -> Self {
        let (next_address, has_declared) = Default::default();
        Self { purpose, addresses, topology: None, owner: None, next_address, has_declared }
    }

    /// Makes each new connection claim the vhost and declare the topology.
    pub fn declaring(self, topology: Topology, owner: Option<Owner>) -> Self {
        Self { topology: Some(topology), owner, ..self }
    }

    /// For another connection of the same node, which need not wait for a new queue again.
    pub fn also_for(&self, purpose: &'static str) -> Self {
        Self {
            topology: self.topology.clone(),
            owner: self.owner.clone(),
            has_declared: self.has_declared.clone(),
            ..Self::new(purpose, self.addresses.clone())
        }
    }

    pub async fn dial(self: Arc<Self>) -> Result<Arc<Connection>, OpenError> {
        let uris = &self.addresses.uris;
        let mut outcome = Err(OpenError::Refused("AMQP_URL holds no address".into()));
        for _ in uris {
            outcome =
                self.connect(&uris[self.next_address.fetch_add(1, Relaxed) % uris.len()]).await;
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
                timeout(CONNECT_TIMEOUT, connecting).await.map_err(io::Error::from)??;
            let declaring = timeout(DECLARE_TIMEOUT, self.declare(&connection));
            Ok((declaring.await.map_err(io::Error::from)??, connection))
        };
        match prepare.await.map_err(|error| explain(uri, &error))? {
            (Claim::Taken, _) => Err(Owner::refusal(&self.addresses)),
            (_, connection) => Ok(Arc::new(connection)),
        }
    }

    async fn declare(&self, connection: &Connection) -> lapin::Result<Claim> {
        let names = &self.addresses.names;
        let claim = match &self.owner {
            Some(owner) => owner.claim(connection, names).await?,
            None => Claim::New,
        };
        let Some(topology) = self.topology.as_ref().filter(|_| claim != Claim::Taken) else {
            return Ok(claim);
        };
        let has_declared = self.has_declared.load(Relaxed);
        let missing = if has_declared || claim == Claim::Ours {
            declare::missing(connection, names, topology, has_declared).await?
        } else {
            Vec::new()
        };
        // A node that starts beside this one may just have made it. It consumes only after its wait.
        let work = declare::find_queue(connection, names, WORK_QUEUE).await?;
        let may_be_new = work.is_none_or(|work| !has_declared && work.consumer_count() == 0);
        declare::all(connection, names, topology).await?;
        if may_be_new {
            tokio::time::sleep(NEW_QUEUE_WAIT).await;
        }
        self.has_declared.store(true, Relaxed);
        for name in missing {
            tracing::error!(name, "restored a queue that had been deleted, without its messages");
        }
        Ok(claim)
    }
}

fn is_untrusted_certificate(error: &lapin::Error) -> bool {
    let ErrorKind::IOError(error) = error.kind() else { return false };
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    matches!(cause, Some(rustls::Error::InvalidCertificate(_)))
}

fn explain(uri: &AMQPUri, error: &lapin::Error) -> OpenError {
    let at = format!("RabbitMQ at {}:{}", uri.authority.host, uri.authority.port);
    if is_over_limit(error) {
        return OpenError::Unreachable(format!(
            "{at} is at one of its limits: {error}. Raise that limit, or have others use less. A \
             node needs two connections for each stream"
        ));
    }
    let fix = match reply_code(error) {
        Some(403) => "Check the user and password in AMQP_URL, and that user's permissions",
        Some(530) => "Check the vhost in AMQP_URL, and that the user may use it",
        Some(PRECONDITION_FAILED) => {
            "It was declared with other arguments than Throughline's. Drain and delete it, or \
             name a vhost of Throughline's own in AMQP_URL"
        }
        _ if is_untrusted_certificate(error) => {
            "Name the CA that signed its certificate in broker.ca_file, and use a host name that \
             the certificate covers"
        }
        _ => return OpenError::Unreachable(format!("{at} is not reachable: {error}")),
    };
    OpenError::Refused(format!("{at} cannot be used: {error}. {fix}"))
}
