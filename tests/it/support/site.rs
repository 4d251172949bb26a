//! A place for one test's data: a folder, or a database and a vhost, with a configuration.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    process::{Command, Output, Stdio},
};

use reqwest::Method;
use tempfile::TempDir;
use throughline::app::{Backend, Setup};
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::{
    node::Node,
    services::{BACKGROUND, Services},
};

/// Tests that measure a recovery have the machine to themselves.
static MACHINE: RwLock<()> = RwLock::const_new(());

pub async fn alone() -> RwLockWriteGuard<'static, ()> {
    MACHINE.write().await
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Embedded,
    Services,
}

/// Makes a test of each function on each back end.
#[macro_export]
macro_rules! on_both_backends {
    ($($test:ident),* $(,)?) => {
        $crate::on_both_backends!(@ embedded Embedded $($test)*);
        $crate::on_both_backends!(@ services Services $($test)*);
    };
    (@ $module:ident $kind:ident $($test:ident)*) => {
        mod $module {
            $(#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn $test() {
                let _turn = $crate::support::site::beside_others().await;
                super::$test($crate::support::site::Site::new($crate::support::site::Kind::$kind).await).await;
            })*
        }
    };
}

/// Makes a test of each function on one back end.
#[macro_export]
macro_rules! on_backend {
    (embedded: $($test:ident),* $(,)?) => { $crate::on_both_backends!(@ embedded_only Embedded $($test)*); };
    (services: $($test:ident),* $(,)?) => { $crate::on_both_backends!(@ services_only Services $($test)*); };
}

pub async fn beside_others() -> RwLockReadGuard<'static, ()> {
    MACHINE.read().await
}

pub struct Site {
    pub kind: Kind,
    /// Of the database and of the vhost.
    pub name: String,
    pub environment: BTreeMap<String, String>,
    folder: TempDir,
    shared: Option<&'static Services>,
}

impl Site {
    pub async fn new(kind: Kind) -> Self {
        let mut site = Self::embedded();
        if kind == Kind::Services {
            let services = Services::shared().await;
            site.attach(services).await;
            site.shared = Some(services);
        }
        site
    }

    pub fn embedded() -> Self {
        let (folder, name) =
            (tempfile::tempdir().unwrap(), format!("t{}", uuid::Uuid::new_v4().simple()));
        let mut site =
            Self { kind: Kind::Embedded, name, environment: BTreeMap::new(), folder, shared: None };
        site.set("DATA_DIR", site.path("data").display()).configure("");
        site
    }

    /// Moves the site onto these services.
    pub async fn attach(&mut self, Services { mongo, rabbit }: &Services) {
        rabbit.add_vhost(&self.name).await;
        self.use_services(
            mongo.uri_through(mongo.port),
            rabbit.url_through(rabbit.port, &self.name),
        );
    }

    pub fn use_services(&mut self, mongo_uri: String, amqp_url: String) {
        self.kind = Kind::Services;
        self.set("MONGO_DB_NAME", self.name.clone())
            .set("MONGO_URI", mongo_uri)
            .set("AMQP_URL", amqp_url);
    }

    pub fn set(&mut self, name: &str, value: impl ToString) -> &mut Self {
        self.environment.insert(name.into(), value.to_string());
        self
    }

    pub fn configure(&mut self, toml: &str) -> &mut Self {
        self.write("throughline.toml", toml);
        self
    }

    pub fn refuse_undeclared_types(&mut self) -> &mut Self {
        self.set("THROUGHLINE__TYPES__*__ENABLED", false)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        std::fs::write(self.path(name), contents).unwrap();
        self.path(name).display().to_string()
    }

    /// The real binary, with this site's settings and no others.
    pub fn command(&self) -> Command {
        let mut command = self.command_without_file();
        command.arg("--config").arg(self.path("throughline.toml"));
        command
    }

    pub fn command_without_file(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_throughline"));
        command.env_clear().envs(&self.environment).current_dir(self.folder.path());
        command.stdin(Stdio::null());
        command
    }

    /// As [`Self::command`], after these shell commands, such as a `ulimit`.
    pub fn command_after(&self, script: &str) -> Command {
        let (binary, mut shell) = (self.command(), Command::new("sh"));
        shell.args(["-c", &format!(r#"{script} && exec "$@""#), "sh"]);
        shell.arg(binary.get_program()).args(binary.get_args());
        shell.env_clear().envs(&self.environment).current_dir(self.folder.path());
        shell
    }

    /// Runs the binary to its end.
    pub async fn run(&self, arguments: &[&str]) -> Ran {
        let mut command = self.command();
        command.args(arguments);
        Ran::of(command).await
    }

    pub async fn node(&self) -> Node {
        Node::start(self.command(), self).await
    }

    pub fn setup(&self) -> Setup {
        Setup::load(Some(&self.path("throughline.toml")), &self.environment).unwrap()
    }

    /// The store and the broker, in this process.
    pub async fn backend(&self) -> Backend {
        Backend::open(&self.setup()).await.unwrap()
    }

    pub async fn mongo(&self) -> mongodb::Database {
        mongodb::Client::with_uri_str(&self.environment["MONGO_URI"])
            .await
            .unwrap()
            .database(&self.name)
    }

    pub fn sqlite(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.path("data/throughline.db")).unwrap()
    }

    pub fn sqlite_format(&self) -> u64 {
        self.sqlite().pragma_query_value(None, "user_version", |row| row.get(0)).unwrap()
    }

    /// Each row of `blocks`, as its seqs, its text as it is stored, and that text decompressed.
    pub fn blocks(&self) -> Vec<(std::ops::RangeInclusive<u64>, Vec<u8>, String)> {
        type Stored<'a> = (Vec<(u64, u64)>, &'a [u8], Option<usize>, &'a [u8]);
        let block = |row: &rusqlite::Row<'_>| {
            let (_, _, plain_bytes, stored): Stored<'_> =
                postcard::from_bytes(&row.get_ref(2)?.as_blob()?[8..]).unwrap();
            let text = plain_bytes.map_or(stored.into(), |_| zstd::decode_all(stored).unwrap());
            Ok((row.get(0)?..=row.get(1)?, stored.into(), String::from_utf8(text).unwrap()))
        };
        let file = self.sqlite();
        let mut select = file.prepare("SELECT first_seq, last_seq, bytes FROM blocks").unwrap();
        select.query_map([], block).unwrap().map(Result::unwrap).collect()
    }

    /// A channel in confirm mode, as another program on the same vhost would have.
    pub async fn amqp(&self) -> lapin::Channel {
        let connection =
            lapin::Connection::connect(&self.environment["AMQP_URL"], Default::default())
                .await
                .unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        channel
    }

    /// Has SQLite fail every append as it does for lack of room, until the function is called.
    pub fn fail_appends(&self) -> impl Fn() + Send + use<> {
        let connection = self.sqlite();
        let fail =
            "CREATE TRIGGER full BEFORE INSERT ON blocks BEGIN SELECT zeroblob(1 << 40); END";
        connection.execute_batch(fail).unwrap();
        move || connection.execute_batch("DROP TRIGGER full").unwrap()
    }

    /// Removes these entries behind the node's back. They must have been commits of their own.
    pub async fn delete_entries(&self, seqs: std::ops::RangeInclusive<i64>) {
        use mongodb::bson::{Document, doc};
        if self.kind == Kind::Services {
            let filter = doc! { "_id": { "$gte": seqs.start(), "$lte": seqs.end() } };
            self.mongo().await.collection::<Document>("events").delete_many(filter).await.unwrap();
        } else {
            let sql = "DELETE FROM blocks WHERE first_seq >= ? AND last_seq <= ?";
            assert!(self.sqlite().execute(sql, seqs.into_inner()).unwrap() > 0);
        }
    }

    /// Replaces or removes a value of the store's state behind the node's back.
    pub async fn set_state(&self, key: &str, value: Option<&str>) {
        use mongodb::bson::{Document, doc};
        let changed = if self.kind == Kind::Services {
            let (state, filter) =
                (self.mongo().await.collection::<Document>("state"), doc! { "_id": key });
            let update = doc! { "$set": { "value": value }, "$inc": { "version": 1 } };
            match value {
                Some(_) => state.update_one(filter, update).await.unwrap().matched_count as usize,
                None => state.delete_one(filter).await.unwrap().deleted_count as usize,
            }
        } else {
            let update = "UPDATE state SET value = ?, version = version + 1 WHERE key = ?";
            match value {
                Some(value) => self.sqlite().execute(update, [value, key]).unwrap(),
                None => self.sqlite().execute("DELETE FROM state WHERE key = ?", [key]).unwrap(),
            }
        };
        assert_eq!(changed, 1, "{key}");
    }

    /// Returns the keys of the store's state that begin with `prefix`.
    pub async fn state_keys(&self, prefix: &str) -> Vec<String> {
        use mongodb::bson::{Document, doc};
        let all: Vec<String> = if self.kind == Kind::Services {
            let state = self.mongo().await.collection::<Document>("state");
            let keys = state.distinct("_id", doc! {}).await.unwrap();
            keys.iter().filter_map(|key| key.as_str().map(Into::into)).collect()
        } else {
            let sqlite = self.sqlite();
            let mut keys = sqlite.prepare("SELECT key FROM state").unwrap();
            keys.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
        };
        all.into_iter().filter(|key| key.starts_with(prefix)).collect()
    }

    pub async fn marked_record_versions(&self) -> u64 {
        use mongodb::bson::{Document, doc};
        if self.kind == Kind::Services {
            let events = self.mongo().await.collection::<Document>("events");
            let marked = doc! { "record.kind": "order", "record.deleted": true };
            return events.count_documents(marked).await.unwrap();
        }
        let sql = "SELECT count(record_deleted) FROM record_entries";
        self.sqlite().query_row(sql, [], |row| row.get(0)).unwrap()
    }

    /// Has the store itself refuse every event from `source`, or none.
    pub async fn refuse_source(&self, source: Option<&str>) {
        use mongodb::bson::doc;
        if self.kind == Kind::Services {
            let validator =
                source.map_or(doc! {}, |source| doc! { "raw.source": { "$ne": source } });
            self.mongo()
                .await
                .run_command(doc! { "collMod": "events", "validator": validator })
                .await
                .unwrap();
            return;
        }
        // The trigger cannot look into a compressed commit, so it has that written entry by entry.
        let sql = source.map_or("DROP TRIGGER refuse".into(), |source| {
            format!(
                "CREATE TRIGGER refuse BEFORE INSERT ON blocks
                 WHEN instr(NEW.bytes, CAST('\"source\":\"{source}\"' AS BLOB))
                   OR NEW.is_sealed AND NEW.last_seq > (SELECT coalesce(max(last_seq), 0) FROM blocks)
                 BEGIN SELECT RAISE(ABORT, 'failed validation'); END"
            )
        });
        self.sqlite().execute_batch(&sql).unwrap();
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let (Some(services), name) = (self.shared, self.name.clone()) else { return };
        let (done, removed) = std::sync::mpsc::channel();
        BACKGROUND.spawn(async move {
            services
                .rabbit
                .manage(Method::DELETE, &format!("vhosts/{name}"), serde_json::Value::Null)
                .await;
            let mongo = services.mongo.client().await;
            let all = mongo.list_database_names().await.unwrap_or_default();
            for database in all.iter().filter(|database| database.starts_with(&name)) {
                let _ = mongo.database(database).drop().await;
            }
            done.send(())
        });
        let _ = removed.recv();
    }
}

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub async fn of(command: Command) -> Self {
        let mut command = tokio::process::Command::from(command);
        let output = tokio::time::timeout(super::DEADLINE, command.kill_on_drop(true).output());
        let Output { status, stdout, stderr } = output.await.expect("the command to end").unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: status.code(), stdout, stderr }
    }

    /// Asserts the exit code, and that standard error says each of `told`.
    #[track_caller]
    pub fn expect(self, code: i32, told: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{self:?}");
        for words in told {
            assert!(self.stderr.contains(words), "{words:?} is not in {:?}", self.stderr);
        }
        self
    }
}
