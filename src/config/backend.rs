//! Which back end the settings ask for.

use std::path::PathBuf;

use serde::Deserialize;

use super::{
    Check, Secret, Settings,
    sources::{Sources, read_text},
};

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendName {
    Services,
    Embedded,
}

#[derive(Clone, Debug)]
pub enum Backend {
    Embedded {
        data_dir: PathBuf,
    },
    Services {
        mongo_uri: Secret,
        mongo_db_name: String,
        amqp_urls: Vec<Secret>,
        /// The broker's private CA, as PEM.
        amqp_ca: Option<String>,
    },
}

const MONGO_URI: [&str; 2] = ["storage", "mongo_uri"];
const AMQP_URL: [&str; 2] = ["broker", "amqp_url"];

pub(super) fn choose(settings: &Settings, check: &mut Check<'_>) -> Backend {
    let (storage, broker) = (&settings.storage, &settings.broker);
    let embedded = Backend::Embedded { data_dir: storage.data_dir.clone() };
    let (mongo_uri, amqp_url) = match (storage.backend, &storage.mongo_uri, &broker.amqp_url) {
        (Some(BackendName::Embedded), ..) | (None, None, None) => return embedded,
        (_, Some(mongo_uri), Some(amqp_url)) => (mongo_uri, amqp_url),
        (_, mongo_uri, amqp_url) => {
            for (path, _) in [(MONGO_URI, mongo_uri), (AMQP_URL, amqp_url)]
                .iter()
                .filter(|(_, url)| url.is_none())
            {
                check.fault(
                    path,
                    "is missing: the services back end needs both MONGO_URI and AMQP_URL",
                );
            }
            return embedded;
        }
    };

    // The parsers' own errors may quote a password.
    if mongodb::options::ConnectionString::parse(mongo_uri.expose()).is_err() {
        check.fault(&MONGO_URI, "must be a MongoDB connection string, such as mongodb://user:password@host:27017/?replicaSet=rs0, with known options and a percent-encoded password");
    }
    let name = &storage.mongo_db_name;
    if !(1..64).contains(&name.len()) || name.contains(['/', '\\', '.', ' ', '"', '$', '\0']) {
        check.fault(
            &["storage", "mongo_db_name"],
            "must be 1 to 63 bytes, with none of / \\ . \" $ or a space",
        );
    }
    let amqp_urls = split_addresses(amqp_url.expose());
    let is_amqp = |url: url::Url| matches!(url.scheme(), "amqp" | "amqps") && url.has_host();
    if !amqp_urls.iter().all(|url| url.expose().parse().is_ok_and(is_amqp)) {
        check.fault(&AMQP_URL, "must be one or more addresses such as amqp://user:password@host:5672/vhost, parted by commas, with percent-encoded passwords");
    }
    let amqp_ca = broker.ca_file.as_ref().and_then(|file| {
        let pem = read_text(&check.folder.join(file)).and_then(|pem| {
            match pem.contains("BEGIN CERTIFICATE") {
                true => Ok(pem),
                false => Err("holds no PEM certificate".into()),
            }
        });
        check.take(&["broker", "ca_file"], pem)
    });
    Backend::Services {
        mongo_uri: mongo_uri.clone(),
        mongo_db_name: name.clone(),
        amqp_urls,
        amqp_ca,
    }
}

/// These are no faults, since one file may serve a laptop and the services alike.
pub(super) fn unused_settings(
    backend: &Backend,
    settings: &Settings,
    sources: &Sources,
) -> Vec<String> {
    let Backend::Embedded { .. } = backend else { return Vec::new() };
    let named = settings
        .records
        .iter()
        .filter(|(_, kind)| kind.exchange.as_ref().is_some_and(|name| !name.is_empty()));
    let given =
        named.map(|(kind, _)| ["records", kind, "exchange"]).filter(|path| sources.is_given(path));
    let explain = |path: [&str; 3]| {
        format!(
            "{} has no effect: the embedded back end has no exchanges. Bind a subscriber to \"{}.changed\"",
            sources.describe(&path),
            path[1]
        )
    };
    given.map(explain).collect()
}

/// A comma only parts addresses where a scheme follows it, since a password may hold one.
fn split_addresses(list: &str) -> Vec<Secret> {
    let mut addresses: Vec<Secret> = Vec::new();
    for piece in list.trim_end_matches(',').split(',').map(str::trim) {
        match addresses.last_mut() {
            Some(Secret(last)) if !piece.contains("://") => last.extend([",", piece]),
            _ => addresses.push(Secret(piece.into())),
        }
    }
    addresses
}
