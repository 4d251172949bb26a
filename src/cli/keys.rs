//! `throughline keys`.

use reqwest::Method;
use serde_json::{Map, Value};

use super::{
    Failure, Remote,
    client::{fetch, with_json},
    filter::FilterArgs,
    listing::{cell, list, print},
    output,
};

const PATH: &str = "keys";

#[derive(clap::Args)]
pub(super) struct Keys {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    remote: Remote,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List them: as a table on a terminal, and as JSON lines in a pipe
    List,
    /// Make one, and print it. It cannot be shown again
    Create(Box<NewKey>),
    /// Revoke one
    #[command(alias = "delete")]
    Revoke { id: String },
}

#[derive(clap::Args)]
struct NewKey {
    name: String,
    /// What it may do. Repeat it, or separate several with commas
    #[arg(long = "scope", value_name = "SCOPE", required = true, value_delimiter = ',')]
    #[arg(value_parser = ["ingest", "records", "read", "consume", "admin"])]
    scopes: Vec<String>,
    /// A subscriber that it may pull from [default: all]
    #[arg(long = "subscriber", value_name = "NAME")]
    subscribers: Vec<String>,
    /// The events that it may send to each node, such as 100/s
    #[arg(long)]
    rate: Option<String>,
    /// How long it lasts, such as 15m or 90d [default: for ever]
    #[arg(long, value_name = "DURATION")]
    expires_in: Option<String>,
    #[command(flatten)]
    filter: FilterArgs,
}

impl NewKey {
    fn into_json(self, streams: Option<String>) -> Value {
        let filter = self.filter.into_json();
        let members: [(_, Option<Value>); 7] = [
            ("name", Some(self.name.into())),
            ("scopes", Some(self.scopes.into())),
            ("subscribers", (!self.subscribers.is_empty()).then(|| self.subscribers.into())),
            ("filter", (!filter.is_empty()).then(|| filter.into())),
            ("streams", streams.map(|names| names.split(',').collect())),
            ("rate", self.rate.map(Into::into)),
            ("expiresIn", self.expires_in.map(Into::into)),
        ];
        let given = members.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
        given.collect::<Map<_, _>>().into()
    }
}

impl Keys {
    pub async fn run(mut self) -> Result<(), Failure> {
        // Keys belong to the node. Here the option names the streams that a new one is for.
        let streams = self.remote.stream.take();
        let client = self.remote.connect()?;
        match self.action {
            Action::List => list(&client, &[PATH], Vec::new(), "after", row).await,
            Action::Create(new) => {
                print(with_json(
                    client.request(Method::POST, &[PATH], &[]),
                    &new.into_json(streams),
                ))
                .await
            }
            Action::Revoke { id } => {
                fetch(client.request(Method::DELETE, &[PATH, &id], &[])).await?;
                output::line(format_args!("{id} revoked"))
            }
        }
    }
}

fn row(key: &Value) -> String {
    let [id, name, expiry, filter] =
        ["id", "name", "expiresAt", "filter"].map(|name| cell(&key[name]));
    let scopes: Vec<_> = key["scopes"].as_array().into_iter().flatten().map(cell).collect();
    format!("{id:<36}  {name:<20}  {:<16}  expires {expiry:<24}  {filter}", scopes.join(","))
}
