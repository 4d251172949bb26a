//! Restricts the addresses that a webhook may connect to.
//!
//! The right to create a subscriber must not give access to the internal services near this node. A
//! host name is checked as it is resolved for the connection, so DNS cannot give one address to the
//! check and another to the request.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use reqwest::{
    Client, ClientBuilder, Proxy,
    dns::{Name, Resolve, Resolving},
    redirect,
};
use tokio::net::lookup_host;
use url::{Host, Url};

use crate::{config::Config, http::build_clients};

const fn v4([a, b, c, d]: [u8; 4], bits: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), bits)
}

const fn v6([a, b]: [u16; 2], bits: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0), bits)
}

/// IANA's special-purpose ranges, with multicast and all above it.
const NOT_PUBLIC_V4: [Ipv4Net; 14] = [
    v4([0, 0, 0, 0], 8),
    v4([10, 0, 0, 0], 8),
    v4([100, 64, 0, 0], 10),
    v4([127, 0, 0, 0], 8),
    v4([169, 254, 0, 0], 16),
    v4([172, 16, 0, 0], 12),
    v4([192, 0, 0, 0], 24),
    v4([192, 0, 2, 0], 24),
    v4([192, 88, 99, 0], 24),
    v4([192, 168, 0, 0], 16),
    v4([198, 18, 0, 0], 15),
    v4([198, 51, 100, 0], 24),
    v4([203, 0, 113, 0], 24),
    v4([224, 0, 0, 0], 3),
];
const GLOBAL_UNICAST: Ipv6Net = v6([0x2000, 0], 3);
/// These parts of `GLOBAL_UNICAST` are not public: Teredo and other protocols, documentation, 6to4,
/// and a second documentation range.
const NOT_PUBLIC_V6: [Ipv6Net; 4] =
    [v6([0x2001, 0], 23), v6([0x2001, 0xdb8], 32), v6([0x2002, 0], 16), v6([0x3fff, 0], 20)];
/// In this range, an address's last 32 bits are the IPv4 address that a gateway connects to.
const NAT64: Ipv6Net = v6([0x64, 0xff9b], 96);

#[derive(Debug, thiserror::Error)]
#[error("its address is neither public nor in webhooks.allowed_networks")]
pub(super) struct NotAllowed;

#[derive(Clone)]
struct AddressRule {
    allowed: Arc<[IpNet]>,
}

impl AddressRule {
    fn allows(&self, address: IpAddr) -> bool {
        let address = match address.to_canonical() {
            IpAddr::V6(v6) if NAT64.contains(&v6) => {
                Ipv4Addr::from_bits(v6.to_bits() as u32).into()
            }
            other => other,
        };
        let is_public = match address {
            IpAddr::V4(v4) => !NOT_PUBLIC_V4.iter().any(|range| range.contains(&v4)),
            IpAddr::V6(v6) => {
                GLOBAL_UNICAST.contains(&v6)
                    && !NOT_PUBLIC_V6.iter().any(|range| range.contains(&v6))
            }
        };
        is_public || self.allowed.iter().any(|network| network.contains(&address))
    }

    /// Checks a literal IP address or `localhost`. Any other name passes here, and is checked when
    /// it is resolved.
    fn check_host(&self, url: &Url) -> Result<(), NotAllowed> {
        let addresses: &[IpAddr] = match url.host() {
            Some(Host::Ipv4(address)) => &[address.into()],
            Some(Host::Ipv6(address)) => &[address.into()],
            Some(Host::Domain("localhost")) => {
                &[Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]
            }
            _ => return Ok(()),
        };
        addresses.iter().any(|address| self.allows(*address)).then_some(()).ok_or(NotAllowed)
    }
}

impl Resolve for AddressRule {
    fn resolve(&self, name: Name) -> Resolving {
        let rule = self.clone();
        Box::pin(async move {
            let found = lookup_host((name.as_str(), 0)).await?;
            let allowed: Vec<SocketAddr> = found.filter(|found| rule.allows(found.ip())).collect();
            if allowed.is_empty() {
                return Err(NotAllowed.into());
            }
            Ok(Box::new(allowed.into_iter()) as _)
        })
    }
}

const MAX_ANSWER_HEADERS: usize = 256;

/// The HTTP clients that all webhooks share.
pub struct Clients {
    /// This client checks no addresses. It serves the URLs in the configuration file, and all URLs
    /// on a node without keys.
    trusting: ClientPair,
    restricted: Option<(ClientPair, AddressRule)>,
    has_proxy: bool,
}

#[derive(Clone)]
pub(super) struct ClientPair {
    pub pooled: Client,
    /// This client opens a new connection for each request.
    pub fresh: Client,
}

impl ClientPair {
    fn build(builder: impl Fn() -> ClientBuilder) -> reqwest::Result<Self> {
        build_clients(builder, |builder| {
            let fresh = builder().pool_max_idle_per_host(0).build()?;
            Ok(Self { pooled: builder().build()?, fresh })
        })
    }
}

impl Clients {
    pub fn new(config: &Config) -> reqwest::Result<Self> {
        let proxy = config.webhook_proxy.clone().map(Proxy::all).transpose()?;
        // The URL is a secret, so it goes to no proxy that the environment happens to name.
        let builder = || {
            let builder = Client::builder()
                .no_proxy()
                .user_agent(concat!("throughline/", env!("CARGO_PKG_VERSION")))
                .redirect(redirect::Policy::none())
                // An answer whose headers are untidy still says that the fact has arrived.
                .http1_allow_obsolete_multiline_headers_in_responses(true)
                .http1_allow_spaces_after_header_name_in_responses(true)
                .http1_ignore_invalid_headers_in_responses(true)
                .http1_max_headers(MAX_ANSWER_HEADERS);
            proxy.iter().cloned().fold(builder, ClientBuilder::proxy)
        };
        let trusting = ClientPair::build(builder)?;
        let rule =
            AddressRule { allowed: config.settings.webhooks.allowed_networks.clone().into() };
        let restricted = match (config.keys.is_empty(), &proxy) {
            (true, _) => None,
            // The client connects only to the proxy, which the configuration file names.
            // `client_for` checks the webhook's own host.
            (false, Some(_)) => Some((trusting.clone(), rule)),
            (false, None) => {
                Some((ClientPair::build(|| builder().dns_resolver(rule.clone()))?, rule))
            }
        };
        Ok(Self { trusting, restricted, has_proxy: proxy.is_some() })
    }

    /// Checks the URL's host as far as is possible without resolving a name.
    pub(super) fn check(&self, url: &Url) -> Result<(), NotAllowed> {
        self.restricted.as_ref().map_or(Ok(()), |(_, rule)| rule.check_host(url))
    }

    pub(super) async fn client_for(
        &self,
        url: &Url,
        is_from_file: bool,
    ) -> Result<&ClientPair, NotAllowed> {
        let Some((client, rule)) = self.restricted.as_ref().filter(|_| !is_from_file) else {
            return Ok(&self.trusting);
        };
        rule.check_host(url)?;
        // A proxy resolves the name itself, and may know names that this node does not. So a name
        // that does not resolve here is allowed.
        if let Some(name) = url.domain().filter(|_| self.has_proxy)
            && let Ok(mut found) = lookup_host((name, 0)).await
            && !found.all(|found| rule.allows(found.ip()))
        {
            return Err(NotAllowed);
        }
        Ok(client)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(url: &str) -> bool {
        let rule = AddressRule { allowed: ["10.1.0.0/16".parse().unwrap()].into() };
        rule.check_host(&format!("http://{url}/").parse().unwrap()).is_ok()
    }

    #[test]
    fn only_public_and_listed_addresses_are_allowed_however_they_are_spelt() {
        let refused = "127.0.0.1 127.1 2130706433 0x7f.1 0177.0.0.1 0.0.0.0 localhost LOCALHOST \
            10.2.0.1 172.31.255.255 192.168.0.1 169.254.169.254 100.64.0.1 198.18.0.1 224.0.0.1 \
            255.255.255.255 [::1] [::] [::ffff:127.0.0.1] [::127.0.0.1] [64:ff9b::10.0.0.1] \
            [64:ff9b:1::1] [fd00::1] [fe80::1] [ff02::1] [2002:7f00:1::] [2001::1] [2001:db8::1] \
            user:8.8.8.8@127.0.0.1";
        for host in refused.split_whitespace() {
            assert!(!allows(host), "{host}");
        }
        let allowed = "8.8.8.8 172.32.0.1 100.128.0.1 10.1.2.3 [::ffff:10.1.2.3] [2606:4700::1] [64:ff9b::8.8.8.8]";
        for host in allowed.split_whitespace() {
            assert!(allows(host), "{host}");
        }
    }

    #[tokio::test]
    async fn a_name_resolves_only_to_its_allowed_addresses() {
        let resolve = |allowed: &[IpNet]| {
            AddressRule { allowed: allowed.into() }.resolve("localhost".parse().unwrap())
        };
        assert!(resolve(&[]).await.err().unwrap().is::<NotAllowed>());
        let found: Vec<_> = resolve(&["127.0.0.0/8".parse().unwrap()]).await.unwrap().collect();
        assert!(!found.is_empty() && found.iter().all(SocketAddr::is_ipv4));
    }
}
