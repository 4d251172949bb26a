//! `throughline alerts`.

use reqwest::Method;
use serde_json::{Value, json};

use super::{
    Failure, Remote,
    client::{fetch, with_json},
    filter::FilterArgs,
    listing::{cell, list, print},
    output,
};

pub(super) const PATH: &str = "alerts";

#[derive(clap::Args)]
pub(super) struct Alerts {
    /// By default, list
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    remote: Remote,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List them with what is firing: as a table on a terminal, and as JSON lines in a pipe
    List,
    /// Print one's settings and state
    Show { name: String },
    /// Make one, or replace its settings
    Put {
        name: String,
        #[command(flatten)]
        settings: Box<AlertArgs>,
    },
    /// Delete one
    Delete { name: String },
}

#[derive(clap::Args)]
pub(super) struct AlertArgs {
    /// What is wrong when it fires. Its events carry this text
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// Watch each type, source, subject, classification or tag, or each value at a path, by itself
    #[arg(long)]
    by: Option<String>,
    /// Fire on more than this many events within the window
    #[arg(long, value_name = "COUNT", requires = "window")]
    above: Option<u64>,
    #[arg(long, value_name = "DURATION", requires = "above")]
    window: Option<String>,
    /// Fire when a key that has been seen is not seen for this long
    #[arg(long, value_name = "DURATION", conflicts_with = "above")]
    silent_for: Option<String>,
    #[command(flatten)]
    filter: FilterArgs,
}

impl AlertArgs {
    pub fn into_json(self) -> Value {
        let Self { description, by, above, window, silent_for, filter } = self;
        json!({
            "description": description, "filter": filter.into_json(), "by": by,
            "above": above, "window": window, "silent_for": silent_for,
        })
    }
}

impl Alerts {
    pub async fn run(self) -> Result<(), Failure> {
        let client = self.remote.connect()?;
        match self.action.unwrap_or(Action::List) {
            Action::List => list(&client, &[PATH], Vec::new(), "after", row).await,
            Action::Show { name } => print(client.request(Method::GET, &[PATH, &name], &[])).await,
            Action::Put { name, settings } => {
                print(with_json(
                    client.request(Method::PUT, &[PATH, &name], &[]),
                    &settings.into_json(),
                ))
                .await
            }
            Action::Delete { name } => {
                fetch(client.request(Method::DELETE, &[PATH, &name], &[])).await?;
                output::line(format_args!("{name} deleted"))
            }
        }
    }
}

fn row(alert: &Value) -> String {
    let firing: Vec<_> = alert["firing"].as_array().into_iter().flatten().map(cell).collect();
    let state = match firing.len() {
        _ if alert["error"].is_string() => format!("DAMAGED  {}", cell(&alert["error"])),
        0 => "quiet".into(),
        1..=5 => format!("FIRING  {}", firing.join(", ")),
        count => format!("FIRING  {}, and {} more", firing[..5].join(", "), count - 5),
    };
    let limit = alert["keyLimitReachedAt"]
        .as_str()
        .map(|time| format!("  (out of room for keys at {time})"));
    format!("{:<24}  {state}{}", cell(&alert["name"]), limit.unwrap_or_default())
}
