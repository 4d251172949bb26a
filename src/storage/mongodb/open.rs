//! Connecting, checking the deployment, and migrating.

use std::time::Duration;

use mongodb::{
    Client,
    bson::{Document, doc, oid::ObjectId},
    error::{Error, ErrorKind},
    options::{ClientOptions, ConnectionString, ReadConcern, ReadPreference, WriteConcern},
};
use secrecy::{ExposeSecret, SecretString};
use tokio::{runtime::Handle, sync::OnceCell};

use super::{MongoStore, UNAUTHORIZED, schema};
use crate::runtime::outage::OpenError;

const MONGODB_7_WIRE_VERSION: i32 = 21;
const REPLICA_SET_FIX: &str = "Start mongod with `--replSet rs0`, then run `rs.initiate()` once \
                               in mongosh; one member is enough";

impl From<Error> for OpenError {
    fn from(error: Error) -> Self {
        let cause = &error.kind;
        match &**cause {
            ErrorKind::Authentication { .. } => Self::Refused(format!(
                "MongoDB refused the login. Check the user, password and authSource in MONGO_URI \
                 ({cause})"
            )),
            ErrorKind::Command(failure) if failure.code == UNAUTHORIZED => Self::Refused(format!(
                "MongoDB denied access. Put a user with the readWrite role on the database in \
                 MONGO_URI ({cause})"
            )),
            ErrorKind::InvalidTlsConfig { .. } | ErrorKind::InvalidArgument { .. } => {
                Self::Refused(format!("MONGO_URI cannot be used: {cause}"))
            }
            _ => Self::Unreachable(format!(
                "MongoDB is not reachable as a replica set with a primary: {cause}"
            )),
        }
    }
}

/// The connections to one replica set, which all of its streams share.
pub struct Deployment {
    uri: SecretString,
    streams: u32,
    client: OnceCell<Client>,
}

impl Deployment {
    /// `streams` is the most that may use it.
    pub fn new(uri: SecretString, streams: usize) -> Self {
        Self { uri, streams: streams as u32, client: OnceCell::new() }
    }

    /// The databases that the user may use.
    pub async fn database_names(&self) -> Result<Vec<String>, OpenError> {
        Ok(self.client().await?.list_database_names().authorized_databases(true).await?)
    }

    async fn client(&self) -> Result<&Client, OpenError> {
        self.client.get_or_try_init(|| self.connect()).await
    }

    async fn connect(&self) -> Result<Client, OpenError> {
        let mut options = ClientOptions::parse(self.uri.expose_secret()).await?;
        options.app_name.get_or_insert_with(|| "throughline".into());
        // With these, the driver's monitor notices an unresponsive server within seconds, and fails
        // the operations that wait on it.
        options.connect_timeout.get_or_insert(Duration::from_secs(2));
        options.heartbeat_freq.get_or_insert(Duration::from_secs(1));
        options.server_selection_timeout.get_or_insert(Duration::from_secs(2));
        // Each stream keeps one connection busy with its change stream.
        options.max_pool_size.get_or_insert(30 + 2 * self.streams);
        // The durability guarantee depends on these, so the URI cannot weaken them.
        options.selection_criteria = Some(ReadPreference::Primary.into());
        options.read_concern = Some(ReadConcern::majority());
        let mut durable = WriteConcern::majority();
        durable.journal = Some(true);
        options.write_concern = Some(durable);
        // Every write is safe to repeat, so the server need not record each one for the driver.
        options.retry_writes = Some(false);
        Ok(Client::with_options(options)?)
    }
}

impl MongoStore {
    /// The parser's own error may quote a password.
    pub fn check_uri(uri: &str) -> Result<(), &'static str> {
        ConnectionString::parse(uri).map(drop).map_err(|_| {
            "must be a MongoDB connection string, such as \
             mongodb://user:password@host:27017/?replicaSet=rs0, with known options and a \
             percent-encoded password"
        })
    }

    pub fn check_name(name: &str) -> Result<(), &'static str> {
        if !(1..64).contains(&name.len()) || name.contains(['/', '\\', '.', ' ', '"', '$', '\0']) {
            return Err("must be 1 to 63 bytes, with none of / \\ . \" $ or a space");
        }
        Ok(())
    }

    /// A store that is opened read-only is not migrated, so that a backup does not change it.
    pub async fn open(
        deployment: &Deployment,
        name: &str,
        is_read_only: bool,
    ) -> Result<Self, OpenError> {
        let database = deployment.client().await?.database(name);
        check_deployment(&database.run_command(doc! { "hello": 1 }).await?)?;
        let format = schema::format(&database).await?;
        if !is_read_only {
            schema::migrate(&database, format).await?;
        }
        Ok(Self {
            database,
            node: ObjectId::new(),
            large: Default::default(),
            runtime: Handle::current(),
        })
    }
}

fn check_deployment(hello: &Document) -> Result<(), OpenError> {
    if hello.get_i32("maxWireVersion").is_ok_and(|version| version < MONGODB_7_WIRE_VERSION) {
        return Err(OpenError::Refused("MongoDB is too old: upgrade it to 7.0 or later".into()));
    }
    if hello.get_str("msg").is_ok_and(|role| role == "isdbgrid") {
        return Err(OpenError::Refused(
            "MONGO_URI names a mongos, and the log cannot lie in a sharded cluster: its seqs and \
             ids must each be unique across the whole collection. Name the members of a replica set"
                .into(),
        ));
    }
    match (hello.contains_key("setName"), hello.contains_key("isreplicaset")) {
        (true, _) => Ok(()),
        (false, true) => Err(OpenError::Unreachable(format!(
            "MongoDB's replica set is not initiated. {REPLICA_SET_FIX}"
        ))),
        (false, false) => Err(OpenError::Refused(format!(
            "MongoDB is a standalone server, and change streams need a replica set. \
             {REPLICA_SET_FIX}"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mongos_is_refused_with_advice_of_its_own() {
        let hello = doc! { "isWritablePrimary": true, "msg": "isdbgrid", "maxWireVersion": 25 };
        let Err(OpenError::Refused(error)) = check_deployment(&hello) else {
            panic!("not refused")
        };
        assert!(error.contains("mongos") && !error.contains("--replSet"), "{error}");
    }
}
