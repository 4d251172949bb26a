//! `throughline subscribers`.

mod pull;
mod settings;

use reqwest::Method;
use serde_json::{Value, json};

use super::{
    Failure, Remote,
    client::{fetch, parse, with_json},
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
    List {
        /// Only those in this state
        #[arg(long, value_parser = ["healthy", "failing", "disabled", "orphaned"])]
        state: Option<String>,
        /// Only those whose name has this text
        #[arg(long, short, value_name = "TEXT")]
        q: Option<String>,
    },
    /// Print one's settings and progress
    Show { name: String },
    /// Make one, or replace its settings
    Put {
        name: String,
        #[command(flatten)]
        settings: Box<settings::Settings>,
    },
    /// Change some of one's settings, and keep the others
    Patch {
        name: String,
        /// A JSON merge patch, such as '{"enabled": true}'
        #[arg(value_parser = |text: &str| text.parse::<Value>())]
        patch: Value,
    },
    /// Send a webhook a signed sample now, and exit 1 unless its receiver takes it
    Test { name: String },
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
    Seek {
        name: String,
        #[arg(required_unless_present = "since")]
        after: Option<u64>,
        /// Go on with the entries that arrived at this time or later
        #[arg(long, value_name = "TIME", conflicts_with = "after")]
        since: Option<String>,
    },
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
            Action::List { state, q } => {
                list(&client, &[PATH], given([("state", state), ("q", q)]), "after", subscriber_row)
                    .await
            }
            Action::Show { name } => print(client.request(Method::GET, &[PATH, &name], &[])).await,
            Action::Put { name, settings } => {
                print(with_json(
                    client.request(Method::PUT, &[PATH, &name], &[]),
                    &settings.into_json()?,
                ))
                .await
            }
            Action::Patch { name, patch } => {
                print(with_json(client.request(Method::PATCH, &[PATH, &name], &[]), &patch)).await
            }
            Action::Test { name } => {
                let request = client.request(Method::POST, &[PATH, &name, "test"], &[]);
                let result: Value = parse(&fetch(request).await?)?;
                output::line(&result)?;
                result["error"].as_str().map_or(Ok(()), |error| Err(Failure::new(error)))
            }
            Action::Delete { name } => {
                fetch(client.request(Method::DELETE, &[PATH, &name], &[])).await?;
                output::line(format_args!("{name} deleted"))
            }
            Action::Deliveries { name, seq, outcome } => {
                let query = given([("seq", seq.map(|seq| seq.to_string())), ("outcome", outcome)]);
                list(&client, &[PATH, &name, "deliveries"], query, "before", delivery_row).await
            }
            Action::Resend { name, seq } => {
                act(&name, "resend", json!({ "seq": seq }), format!("{seq} will be sent again"))
                    .await
            }
            Action::Skip { name, seq } => {
                act(&name, "skip", json!({ "seq": seq }), format!("{seq} parked")).await
            }
            Action::Seek { name, after, since } => {
                let done = match (after, &since) {
                    (Some(after), _) => format!("{name} goes on after {after}"),
                    (None, since) => {
                        format!("{name} goes on from {}", since.as_deref().unwrap_or_default())
                    }
                };
                act(&name, "seek", json!({ "after": after, "since": since }), done).await
            }
            Action::Pull(pull) => pull.run(&client).await,
        }
    }
}

fn given(query: [(&'static str, Option<String>); 2]) -> Vec<(&'static str, String)> {
    query.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

fn subscriber_row(subscriber: &Value) -> String {
    let [name, handler, cursor, backlog] =
        ["name", "handler", "cursor", "backlog"].map(|name| cell(&subscriber[name]));
    let remark = if subscriber["orphaned"] == true {
        "orphaned".into()
    } else if subscriber["enabled"] == false {
        subscriber["disabledReason"]
            .as_str()
            .map_or("disabled".into(), |why| format!("disabled: {why}"))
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
