//! Builds the HTTP clients of webhooks and of the command line.

use reqwest::{Client, ClientBuilder};

use crate::runtime::outage::root_cause;

/// Makes one or more clients with `build`, from the builders that `builder` gives. On a host with no
/// CA bundle the clients trust no certificate, so plain HTTP works there.
pub fn build_clients<T>(
    builder: impl Fn() -> ClientBuilder,
    build: impl Fn(&dyn Fn() -> ClientBuilder) -> reqwest::Result<T>,
) -> reqwest::Result<T> {
    build(&builder).or_else(|error| {
        let clients = build(&|| builder().tls_certs_only([]))?;
        tracing::warn!(
            cause = root_cause(&error),
            "webhooks cannot use https: install CA certificates, or name a bundle in SSL_CERT_FILE"
        );
        Ok(clients)
    })
}

pub fn build_client(builder: impl Fn() -> ClientBuilder) -> reqwest::Result<Client> {
    build_clients(builder, |builder| builder().build())
}
