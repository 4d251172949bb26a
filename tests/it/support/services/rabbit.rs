//! RabbitMQ.

use std::{process::Stdio, sync::Arc, time::Duration};

use reqwest::Method;
use serde_json::{Value, json};

use super::server::{Provider, Recipe, Server, conda};
use crate::support::{
    process::{Process, free_port},
    until,
};

pub struct Rabbit {
    pub server: Server,
    pub port: u16,
    pub name: String,
    management_port: u16,
    _port_mapper: Option<Arc<PortMapper>>,
}

/// Left to itself, Erlang starts one as a daemon that outlives the tests.
struct PortMapper(u16, #[expect(dead_code)] Process);

impl PortMapper {
    fn start() -> Arc<Self> {
        let port = free_port();
        let mut epmd = conda("epmd");
        epmd.args(["-address", "127.0.0.1", "-port", &port.to_string()]).stderr(Stdio::null());
        Arc::new(Self(port, Process::spawn(&mut epmd)))
    }
}

impl Rabbit {
    pub async fn start() -> Self {
        Self::start_with("", Vec::new(), Vec::new()).await
    }

    pub async fn start_with(
        settings: &str,
        files: Vec<(&'static str, String)>,
        ports: Vec<u16>,
    ) -> Self {
        let mapper = (Provider::chosen() == Provider::Conda).then(PortMapper::start);
        Self::launch(mapper, Recipe { files, ports, ..Recipe::default() }, settings).await
    }

    /// Three nodes, which reach each other on loopback, and so cannot be containers.
    pub async fn cluster() -> Vec<Self> {
        let mapper = PortMapper::start();
        let launch = async |_| Self::launch(Some(mapper.clone()), Recipe::default(), "").await;
        let nodes = futures_util::future::join_all((0..3).map(launch)).await;
        for node in &nodes[1..] {
            node.server.run(&["rabbitmqctl", "--timeout", "90", "join_cluster", &nodes[0].name]);
            node.wait().await;
        }
        nodes
    }

    async fn launch(mapper: Option<Arc<PortMapper>>, mut recipe: Recipe, settings: &str) -> Self {
        let provider = if mapper.is_some() { Provider::Conda } else { Provider::Docker };
        let (port, management_port, address) =
            (free_port(), free_port(), provider.listen_address());
        let name = format!("rabbit{port}@localhost");
        let settings = format!(
            "listeners.tcp.1 = {address}:{port}\nmanagement.tcp.ip = {address}\nmanagement.tcp.port = {management_port}\n\
             loopback_users = none\nlog.console = true\nlog.console.level = warning\nlog.file = false\n\
             distribution.listener.interface = 127.0.0.1\n{settings}\n"
        );
        recipe.image = ("rabbitmq", "4.2-management");
        recipe.command = vec!["rabbitmq-server".into()];
        recipe
            .files
            .extend([("rabbitmq.conf", settings), ("plugins", "[rabbitmq_management].".into())]);
        recipe.ports.extend([port, management_port]);
        recipe.environment = vec![
            ("RABBITMQ_NODENAME", name.clone()),
            ("RABBITMQ_CONFIG_FILE", "{dir}/rabbitmq.conf".into()),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", "{dir}/plugins".into()),
        ];
        if let Some(mapper) = &mapper {
            recipe.environment.extend([
                ("HOME", "{dir}".into()),
                ("RABBITMQ_MNESIA_BASE", "{dir}/data".into()),
                ("RABBITMQ_LOG_BASE", "{dir}/log".into()),
                ("RABBITMQ_DIST_PORT", free_port().to_string()),
                ("RABBITMQ_ERLANG_COOKIE", format!("tests{}", mapper.0)),
                ("ERL_EPMD_PORT", mapper.0.to_string()),
            ]);
        }
        let server = Server::start(provider, recipe).await;
        let rabbit = Self { server, port, name, management_port, _port_mapper: mapper };
        rabbit.wait().await;
        rabbit
    }

    /// Waits until it takes connections.
    pub async fn wait(&self) {
        let url = self.url_through(self.port, "%2f");
        until("RabbitMQ to listen", async || {
            // The client has no deadline of its own.
            let connect = lapin::Connection::connect(&url, Default::default());
            let connection = tokio::time::timeout(Duration::from_secs(1), connect).await;
            matches!(connection, Ok(Ok(_)))
                && self.manage(Method::GET, "whoami", Value::Null).await.is_some()
        })
        .await;
    }

    /// The URL by way of `port`, which may be a proxy's.
    pub fn url_through(&self, port: u16, vhost: &str) -> String {
        format!("amqp://guest:guest@127.0.0.1:{port}/{vhost}")
    }

    pub async fn add_vhost(&self, name: &str) {
        self.manage(Method::PUT, &format!("vhosts/{name}"), json!({})).await.expect("a vhost");
    }

    pub fn manage(
        &self,
        method: Method,
        path: &str,
        body: Value,
    ) -> impl Future<Output = Option<Value>> + use<> {
        let url = format!("http://127.0.0.1:{}/api/{path}", self.management_port);
        let request =
            crate::support::client::http().request(method, url).basic_auth("guest", Some("guest"));
        async move {
            let request = if body.is_null() { request } else { request.body(body.to_string()) };
            let response = request.header("content-type", "application/json").send().await.ok()?;
            Some(
                serde_json::from_slice(&response.error_for_status().ok()?.bytes().await.ok()?)
                    .unwrap_or_default(),
            )
        }
    }
}
