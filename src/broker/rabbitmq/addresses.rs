//! The addresses of one RabbitMQ cluster.

use lapin::uri::AMQPUri;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use url::Url;

use super::Namespace;

/// Both ends drop a silent connection after two or three heartbeats. Until the broker does, the
/// connection's unacked deliveries reach no other consumer. A `heartbeat` in the address overrides
/// this value.
const HEARTBEAT_SECONDS: u16 = 2;

#[derive(Clone)]
pub struct Addresses {
    /// There is at least one.
    pub(super) uris: Vec<AMQPUri>,
    /// A private CA, as PEM.
    pub(super) ca: Option<String>,
    pub(super) names: Namespace,
}

impl Addresses {
    /// Reads a comma-separated list. The error never repeats an address, which may hold a password.
    pub fn parse(list: &str, ca: Option<String>) -> Result<Self, &'static str> {
        let uris: Option<Vec<_>> = split(list).iter().map(|address| parse_one(address)).collect();
        let wanted = "must be one or more comma-separated addresses such as \
                      amqp://user:password@host:5672/vhost, with percent-encoded passwords";
        Ok(Self { uris: uris.ok_or(wanted)?, ca, names: Namespace::default() })
    }

    /// For a stream other than `main`.
    pub fn of_stream(self, name: &str) -> Self {
        Self { names: Namespace::of_stream(name), ..self }
    }

    pub fn check_ca(pem: String) -> Result<String, String> {
        let certificate = CertificateDer::from_pem_slice(pem.as_bytes());
        certificate.map(|_| pem).map_err(|_| "holds no PEM certificate".into())
    }

    pub(super) fn vhost(&self) -> &str {
        self.uris.first().map_or("/", |uri| &uri.vhost)
    }
}

/// A comma only separates addresses where a scheme follows it, since a password may hold one.
fn split(list: &str) -> Vec<String> {
    let mut addresses: Vec<String> = Vec::new();
    for piece in list.trim_end_matches(',').split(',').map(str::trim) {
        match addresses.last_mut() {
            Some(last) if !piece.contains("://") => last.extend([",", piece]),
            _ => addresses.push(piece.into()),
        }
    }
    addresses
}

fn parse_one(address: &str) -> Option<AMQPUri> {
    // lapin would treat an address without a host as localhost.
    Url::parse(address).ok().filter(Url::has_host)?;
    let mut uri: AMQPUri = address.parse().ok()?;
    uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
    // In AMQP a trailing slash names the empty vhost, but users mean the default one.
    if uri.vhost.is_empty() {
        uri.vhost = "/".into();
    }
    Some(uri)
}
