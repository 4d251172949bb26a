//! `throughline subscribers`.

mod pull;
mod settings;

use reqwest::Method;
use serde_json::{Value, json};

use super::{
    Failure, Remote,
    client::{fetch, with_json},
    listing::{cell, list, print},
    output,
};

const PATH: &str = "subscribers";

#[derive(clap::Args)]
pub(super) struct Subscribers {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    remote: Remote,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List them: as a table on a terminal, and as JSON lines in a pipe
    List,
    /// Print one's settings and progress
    Show { name: String },
    /// Make one, or replace its settings
    Put {
        name: String,
        #[command(flatten)]
        settings: Box<settings::Settings>,
    },
    /// Delete one, with the facts that it still owes
    Delete { name: String },
    /// List one's latest attempts, newest first
    Deliveries {
        name: String,
        /// Only those of this fact
        #[arg(long)]
        seq: Option<u64>,
        /// Only those that ended so
        #[arg(long, value_parser = ["delivered", "failed", "delayed"])]
        outcome: Option<String>,
    },
    /// Send one fact again
    Resend { name: String, seq: u64 },
    /// Park a fact that is holding others up
    Skip { name: String, seq: u64 },
    /// Go on after this seq, back or forward
    Seek { name: String, after: u64 },
    /// Print facts as JSON lines, and ack them once they are written
    Pull(pull::Pull),
}

impl Subscribers {
    pub async fn run(self) -> Result<(), Failure> {
        let client = self.remote.connect()?;
        let act = async |name: &str, action, body, done: String| {
            fetch(with_json(client.request(Method::POST, &[PATH, name, action], &[]), &body))
                .await?;
            output::line(done)
        };
        match self.action {
            Action::List => list(&client, &[PATH], Vec::new(), "after", subscriber_row).await,
            Action::Show { name } => print(client.request(Method::GET, &[PATH, &name], &[])).await,
            Action::Put { name, settings } => {
                print(with_json(
                    client.request(Method::PUT, &[PATH, &name], &[]),
                    &settings.into_json()?,
                ))
                .await
            }
            Action::Delete { name } => {
                fetch(client.request(Method::DELETE, &[PATH, &name], &[])).await?;
                output::line(format_args!("{name} deleted"))
            }
            Action::Deliveries { name, seq, outcome } => {
                let given = [("seq", seq.map(|seq| seq.to_string())), ("outcome", outcome)];
                let query = given.into_iter().filter_map(|(name, value)| Some((name, value?)));
                list(&client, &[PATH, &name, "deliveries"], query.collect(), "before", delivery_row)
                    .await
            }
            Action::Resend { name, seq } => {
                act(&name, "resend", json!({ "seq": seq }), format!("{seq} will be sent again"))
                    .await
            }
            Action::Skip { name, seq } => {
                act(&name, "skip", json!({ "seq": seq }), format!("{seq} parked")).await
            }
            Action::Seek { name, after } => {
                act(
                    &name,
                    "seek",
                    json!({ "after": after }),
                    format!("{name} goes on after {after}"),
                )
                .await
            }
            Action::Pull(pull) => pull.run(&client).await,
        }
    }
}

fn subscriber_row(subscriber: &Value) -> String {
    let [name, handler, cursor, backlog] =
        ["name", "handler", "cursor", "backlog"].map(|name| cell(&subscriber[name]));
    let remark = if subscriber["orphaned"] == true {
        "orphaned".into()
    } else if subscriber["enabled"] == false {
        "disabled".into()
    } else if subscriber["failing"] == true {
        cell(&subscriber["lastError"])
    } else {
        String::new()
    };
    format!("{name:<24}  {handler:<7}  cursor {cursor:<10}  backlog {backlog:<8}  {remark}")
}

fn delivery_row(delivery: &Value) -> String {
    let [at, seq, outcome, millis] =
        ["at", "seq", "outcome", "durationMs"].map(|name| cell(&delivery[name]));
    format!(
        "{at:<24}  seq {seq:<10}  {outcome:<9}  {millis:>5} ms  {}",
        delivery["error"].as_str().unwrap_or_default()
    )
}
