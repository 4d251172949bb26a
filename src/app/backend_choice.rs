//! Which back end the settings ask for.

use std::path::PathBuf;

use secrecy::{ExposeSecret, SecretString};

use crate::{
    broker::rabbitmq::Addresses,
    config::{BackendName, Checker, Settings},
    storage::mongodb::MongoStore,
};

const MONGO_URI: [&str; 2] = ["storage", "mongo_uri"];
const AMQP_URL: [&str; 2] = ["broker", "amqp_url"];

pub(super) enum BackendChoice {
    Embedded { data_dir: PathBuf },
    Services { mongo_uri: SecretString, mongo_db_name: String, amqp: Addresses },
}

impl BackendChoice {
    /// If this records a fault in `check`, the returned value is not used.
    pub fn of(settings: &Settings, check: &mut Checker<'_>) -> Self {
        let (storage, broker) = (&settings.storage, &settings.broker);
        let wants_services = match storage.backend {
            Some(name) => name == BackendName::Services,
            None => storage.mongo_uri.is_some() || broker.amqp_url.is_some(),
        };
        let services = wants_services.then(|| Self::services(settings, check)).flatten();
        services.unwrap_or_else(|| Self::Embedded { data_dir: storage.data_dir.clone() })
    }

    fn services(settings: &Settings, check: &mut Checker<'_>) -> Option<Self> {
        let missing = "is missing: the services back end needs both MONGO_URI and AMQP_URL";
        let mongo_uri =
            check.ok_or_report(&MONGO_URI, settings.storage.mongo_uri.clone().ok_or(missing));
        let amqp_url =
            check.ok_or_report(&AMQP_URL, settings.broker.amqp_url.as_ref().ok_or(missing));
        let (mongo_uri, amqp_url) = mongo_uri.zip(amqp_url)?;

        let mongo_db_name = settings.storage.mongo_db_name.clone();
        check.ok_or_report(&MONGO_URI, MongoStore::check_uri(mongo_uri.expose_secret()));
        check.ok_or_report(&["storage", "mongo_db_name"], MongoStore::check_name(&mongo_db_name));
        let ca = settings.broker.ca_file.as_ref().and_then(|file| {
            let pem = check.read_file(file).1.and_then(Addresses::check_ca);
            check.ok_or_report(&["broker", "ca_file"], pem)
        });
        let amqp = check.ok_or_report(&AMQP_URL, Addresses::parse(amqp_url.expose_secret(), ca))?;
        Some(Self::Services { mongo_uri, mongo_db_name, amqp })
    }

    /// Warnings for settings that have no effect on this back end. They are not errors, since one
    /// file may be used both on a laptop and with the services.
    pub fn warnings(&self, settings: &Settings, check: &Checker<'_>) -> Vec<String> {
        let Self::Embedded { .. } = self else { return Vec::new() };
        let mut warnings = Vec::new();
        for (kind, declared) in &settings.records {
            let path = ["records", kind, "exchange"];
            if declared.exchange.as_ref().is_some_and(|name| !name.is_empty())
                && check.is_given(&path)
            {
                warnings.push(format!(
                    "{} has no effect: the embedded back end has no exchanges. Bind a subscriber \
                     to \"{kind}.changed\"",
                    check.describe(&path)
                ));
            }
        }
        warnings
    }

    /// RabbitMQ pushes the whole prefetch into our memory, while the embedded queue is read on
    /// demand.
    pub fn default_prefetch(&self) -> u16 {
        match self {
            Self::Embedded { .. } => 256,
            Self::Services { .. } => 32,
        }
    }
}
