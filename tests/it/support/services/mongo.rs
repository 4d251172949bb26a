//! MongoDB.

use mongodb::{
    Client,
    bson::{Document, doc},
};

use super::server::{MONGO_VERSION, Provider, Recipe, Server};
use crate::support::{process::free_port, until};

pub struct Mongo {
    pub server: Server,
    pub port: u16,
    /// What a client adds to its URI, such as TLS options.
    pub options: String,
    /// `user:password@`, where one is needed.
    pub login: String,
}

impl Mongo {
    /// A replica set of one.
    pub async fn start(arguments: &[&str]) -> Self {
        let mongo = Self::launch(
            Provider::chosen(),
            &[&["--replSet", "rs0"], arguments].concat(),
            Vec::new(),
        )
        .await;
        Self::initiate(&[&mongo]).await;
        mongo
    }

    /// Three members, which reach each other on loopback, and so cannot be containers.
    pub async fn cluster() -> Vec<Self> {
        let launch =
            async |_| Self::launch(Provider::Conda, &["--replSet", "rs0"], Vec::new()).await;
        let members = futures_util::future::join_all((0..3).map(launch)).await;
        Self::initiate(&members.iter().collect::<Vec<_>>()).await;
        members
    }

    /// A replica set of one with the users `root` and `app`, whose passwords are their names. Clients
    /// from here on log in as `root`.
    pub async fn with_users() -> Self {
        // Users are made first, and a key file that only its owner can read then turns checks on.
        let script = r#"[ -e {dir}/key ] && set -- "$@" --keyFile {dir}/key; exec "$@""#;
        let (wrapper, set) = (["sh", "-c", script, "sh"], ["--replSet", "rs0"]);
        let mut mongo = Self::launch_by(Provider::chosen(), &wrapper, &set, Vec::new()).await;
        Self::initiate(&[&mongo]).await;
        for (name, role) in [("root", "root"), ("app", "readWriteAnyDatabase")] {
            mongo.admin(doc! { "createUser": name, "pwd": name, "roles": [role] }).await.unwrap();
        }
        mongo.server.run(&["sh", "-c", "umask 077; echo sharedsecret > key"]);
        mongo.server.kill();
        mongo.server.revive();
        mongo.login = "root:root@".into();
        Self::primary(&[&mongo]).await;
        mongo
    }

    pub async fn launch(
        provider: Provider,
        arguments: &[&str],
        files: Vec<(&'static str, String)>,
    ) -> Self {
        Self::launch_by(provider, &[], arguments, files).await
    }

    async fn launch_by(
        provider: Provider,
        wrapper: &[&str],
        arguments: &[&str],
        files: Vec<(&'static str, String)>,
    ) -> Self {
        let port = free_port();
        let (address, number) = (provider.listen_address(), port.to_string());
        let always = [
            "mongod",
            "--dbpath",
            "{dir}",
            "--bind_ip",
            address,
            "--port",
            &number,
            "--nounixsocket",
            "--quiet",
        ];
        let command =
            wrapper.iter().chain(&always).chain(arguments).map(ToString::to_string).collect();
        let recipe = Recipe {
            image: ("mongo", &MONGO_VERSION),
            command,
            files,
            ports: vec![port],
            ..Recipe::default()
        };
        Self {
            server: Server::start(provider, recipe).await,
            port,
            options: String::new(),
            login: String::new(),
        }
    }

    pub async fn initiate(members: &[&Self]) {
        for member in members {
            until("mongod to listen", async || member.admin(doc! { "ping": 1 }).await.is_some())
                .await;
        }
        let hosts = members
            .iter()
            .zip(0..)
            .map(|(member, id)| doc! { "_id": id, "host": format!("localhost:{}", member.port) });
        let set = doc! { "_id": "rs0", "members": hosts.collect::<Vec<_>>(), "settings": { "electionTimeoutMillis": 2000 } };
        members[0].admin(doc! { "replSetInitiate": set }).await.expect("replSetInitiate");
        Self::primary(members).await;
    }

    /// Waits until one of the members takes writes, and returns its index.
    pub async fn primary(members: &[&Self]) -> usize {
        crate::support::eventually("a primary", async || {
            for (index, member) in members.iter().enumerate() {
                let hello = member.admin(doc! { "hello": 1 }).await;
                if hello.is_some_and(|hello| hello.get_bool("isWritablePrimary").unwrap_or(false)) {
                    return Some(index);
                }
            }
            None
        })
        .await
    }

    /// Whether it has its place in the set, as the primary or as a secondary.
    pub async fn is_member(&self) -> bool {
        let hello = self.admin(doc! { "hello": 1 }).await.unwrap_or_default();
        ["isWritablePrimary", "secondary"].iter().any(|role| hello.get_bool(role).unwrap_or(false))
    }

    /// The URI by way of `port`, which may be a proxy's.
    pub fn uri_through(&self, port: u16) -> String {
        format!("mongodb://{}localhost:{port}/?directConnection=true{}", self.login, self.options)
    }

    pub async fn client(&self) -> Client {
        Client::with_uri_str(self.uri_through(self.port)).await.unwrap()
    }

    pub async fn admin(&self, command: Document) -> Option<Document> {
        let uri = self.uri_through(self.port) + "&serverSelectionTimeoutMS=200";
        Client::with_uri_str(uri).await.unwrap().database("admin").run_command(command).await.ok()
    }
}
