//! Builds the HTTP clients of webhooks and of the command line.

use reqwest::{Client, ClientBuilder};

use crate::runtime::outage::root_cause;

/// A host with no CA bundle gets a client that trusts no certificate, so plain HTTP works there.
pub fn build_client(builder: impl Fn() -> ClientBuilder) -> reqwest::Result<Client> {
    builder().build().or_else(|error| {
        let client = builder().tls_certs_only([]).build()?;
        tracing::warn!(
            cause = root_cause(&error),
            "webhooks cannot use https: install CA certificates, or name a bundle in SSL_CERT_FILE"
        );
        Ok(client)
    })
}
