//! Which back end the settings ask for.

use std::{path::PathBuf, sync::Arc};

use secrecy::ExposeSecret;

use crate::{
    broker::rabbitmq::Addresses,
    config::{BackendName, Checker, Settings},
    storage::mongodb::{Deployment, MongoStore},
};

const MONGO_URI: [&str; 2] = ["storage", "mongo_uri"];
const AMQP_URL: [&str; 2] = ["broker", "amqp_url"];
/// Within `DATA_DIR`. It has a folder for each stream other than `main`.
pub(super) const STREAMS_FOLDER: &str = "streams";
/// Such a stream's database is named by that of `main`, this, and the stream.
pub(super) const DATABASE_SEPARATOR: &str = "--";

#[derive(Clone)]
pub(super) enum BackendChoice {
    Embedded { data_dir: PathBuf },
    Services { mongo: Arc<Deployment>, mongo_db_name: String, amqp: Addresses },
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
        let amqp = Addresses::parse(amqp_url.expose_secret(), private_ca(settings, check));
        let mongo = Arc::new(Deployment::new(mongo_uri, 1 + settings.streams.len()));
        Some(Self::Services { mongo, mongo_db_name, amqp: check.ok_or_report(&AMQP_URL, amqp)? })
    }

    /// Where another stream lies by default, given that this is the choice for `main`.
    pub fn beside_main(&self, name: &str) -> Self {
        match self {
            Self::Embedded { data_dir } => {
                Self::Embedded { data_dir: data_dir.join(STREAMS_FOLDER).join(name) }
            }
            Self::Services { mongo, mongo_db_name, amqp } => Self::Services {
                mongo: mongo.clone(),
                mongo_db_name: [mongo_db_name, DATABASE_SEPARATOR, name].concat(),
                amqp: amqp.clone().of_stream(name),
            },
        }
    }

    /// The same for a stream of the configuration, which may name services of its own.
    pub fn of_stream(
        &self,
        name: &str,
        settings: &Settings,
        check: &mut Checker<'_>,
    ) -> Option<Self> {
        let given = settings.streams.get(name)?;
        let (mut mongo, mongo_db_name, mut amqp) = match self.beside_main(name) {
            Self::Services { mongo, mongo_db_name, amqp } => (mongo, mongo_db_name, amqp),
            embedded => return Some(embedded),
        };
        let own_uri = check.secret(
            ["streams", name, "mongo_uri"],
            given.mongo_uri.as_ref(),
            given.mongo_uri_env.as_ref(),
        );
        if let Some((setting, uri)) = own_uri {
            check.ok_or_report(&["streams", name, &setting], MongoStore::check_uri(&uri));
            mongo = Arc::new(Deployment::new(uri.into(), 1));
        }
        let own_url = check.secret(
            ["streams", name, "amqp_url"],
            given.amqp_url.as_ref(),
            given.amqp_url_env.as_ref(),
        );
        if let Some((setting, url)) = own_url {
            let parsed = Addresses::parse(&url, private_ca(settings, check));
            amqp = check.ok_or_report(&["streams", name, &setting], parsed)?.of_stream(name);
        }
        let is_usable = MongoStore::check_name(&mongo_db_name)
            .map_err(|wrong| format!("has the database {mongo_db_name:?}, whose name {wrong}"));
        check.ok_or_report(&["streams", name], is_usable);
        Some(Self::Services { mongo, mongo_db_name, amqp })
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
        for (name, given) in &settings.streams {
            if given.mongo_uri.is_some()
                || given.mongo_uri_env.is_some()
                || given.amqp_url.is_some()
                || given.amqp_url_env.is_some()
            {
                warnings.push(format!(
                    "the services of the stream {name} are not used: this is the embedded back end"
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

fn private_ca(settings: &Settings, check: &mut Checker<'_>) -> Option<String> {
    let pem = check.read_file(settings.broker.ca_file.as_ref()?).1.and_then(Addresses::check_ca);
    check.ok_or_report(&["broker", "ca_file"], pem)
}
