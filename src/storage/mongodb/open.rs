//! Connecting, checking the deployment, and migrating.

use std::time::Duration;

use mongodb::{
    Client, Database,
    bson::{Document, doc, oid::ObjectId},
    error::{Error, ErrorKind},
    options::{ClientOptions, ReadConcern, ReadPreference, WriteConcern},
};
use tokio::{runtime::Handle, time::Instant};

use super::MongoStore;
use crate::outage::OpenError;

/// The format's version is the number of these that have been applied. Each is a list of
/// commands that can be run twice, and by two nodes at once.
const MIGRATIONS: [&str; 1] = [include_str!("../../../migrations/mongodb/0001_initial.json")];
const MONGODB_7_WIRE_VERSION: i32 = 21;
const UNAUTHORIZED: i32 = 13;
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

impl MongoStore {
    pub async fn open(uri: &str, name: &str) -> Result<Self, OpenError> {
        let mut options = ClientOptions::parse(uri).await?;
        options.app_name.get_or_insert_with(|| "throughline".into());
        // The monitor then notices a silent server within seconds, and fails what waits on it.
        options.connect_timeout.get_or_insert(Duration::from_secs(2));
        options.heartbeat_freq.get_or_insert(Duration::from_secs(1));
        options.server_selection_timeout.get_or_insert(Duration::from_secs(2));
        options.max_pool_size.get_or_insert(32);
        // The promise rests on these, so the URI cannot weaken them.
        options.selection_criteria = Some(ReadPreference::Primary.into());
        options.read_concern = Some(ReadConcern::majority());
        let mut durable = WriteConcern::majority();
        durable.journal = Some(true);
        options.write_concern = Some(durable);
        // Every write is safe to repeat, so the server need not record each one for the driver.
        options.retry_writes = Some(false);

        let database = Client::with_options(options)?.database(name);
        check_deployment(&database).await?;
        migrate(&database).await?;
        Ok(Self {
            database,
            node: ObjectId::new(),
            busy_until: Instant::now().into(),
            runtime: Handle::current(),
        })
    }
}

async fn check_deployment(database: &Database) -> Result<(), OpenError> {
    let hello = database.run_command(doc! { "hello": 1 }).await?;
    if hello.get_i32("maxWireVersion").is_ok_and(|version| version < MONGODB_7_WIRE_VERSION) {
        return Err(OpenError::Refused("MongoDB is too old: upgrade it to 7.0 or later".into()));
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

async fn migrate(database: &Database) -> Result<(), OpenError> {
    let applied = database.collection::<Document>("migrations");
    let newest = applied.find_one(doc! {}).sort(doc! { "_id": -1 }).await?;
    let format = newest.and_then(|newest| newest.get_i32("_id").ok()).unwrap_or(0) as usize;
    if format > MIGRATIONS.len() {
        let place = format!("the MongoDB database {}", database.name());
        return Err(OpenError::newer_format(place, format, MIGRATIONS.len()));
    }
    for (migration, version) in MIGRATIONS.iter().zip(1..).skip(format) {
        let failed = |cause: String| format!("migration {version} failed: {cause}");
        let commands: Vec<Document> = serde_json::from_str(migration)
            .map_err(|error| OpenError::Refused(failed(error.to_string())))?;
        for mut command in commands {
            command.insert("writeConcern", doc! { "w": "majority" });
            let reply = database.run_command(command).await?;
            if let Some(error) = reply.get("writeErrors").or(reply.get("writeConcernError")) {
                return Err(OpenError::Unreachable(failed(error.to_string())));
            }
        }
        let done = doc! { "$currentDate": { "appliedAt": true } };
        applied.update_one(doc! { "_id": version }, done).upsert(true).await?;
    }
    Ok(())
}
