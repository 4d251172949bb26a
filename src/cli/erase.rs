//! `throughline erase`.

use std::{io, time::Duration};

use reqwest::Method;
use serde_json::{Value, json};

use super::{
    Failure, Remote,
    client::{fetch, parse, with_json},
    filter::FilterArgs,
    listing::cell,
    output,
};

const PATH: &str = "erasures";
/// A dry run with a filter that the index cannot help with reads the whole log.
const ANSWER_TIMEOUT: Duration = Duration::from_hours(1);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub(super) struct Erase {
    /// Only say how many entries match
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Do not ask before going on
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    filter: FilterArgs,
}

impl Erase {
    pub async fn run(self) -> Result<(), Failure> {
        let (client, filter) =
            (self.remote.connect_with_timeout(ANSWER_TIMEOUT)?, self.filter.into_json());
        let post = async |dry_run: bool| {
            let request = with_json(
                client.request(Method::POST, &[PATH], &[]),
                &json!({ "filter": filter, "dryRun": dry_run }),
            );
            parse::<Value>(&fetch(request).await?)
        };
        output::line(format_args!("Entries that match: {}", post(true).await?["matched"]))?;
        if self.dry_run {
            return Ok(());
        }
        if !self.yes && !is_confirmed()? {
            return Err(Failure::new("nothing was erased. Answer yes, or pass --yes"));
        }

        let id = cell(&post(false).await?["id"]);
        eprintln!("The erasure {id} has begun, and goes on even if you stop waiting.");
        let mut held_up_by = Value::Null;
        loop {
            let mut status: Value =
                parse(&fetch(client.request(Method::GET, &[PATH, &id], &[])).await?)?;
            if status["state"] == "done" {
                return output::line(format_args!("Entries erased: {}", status["erased"]));
            }
            if held_up_by != status["heldUpBy"] {
                held_up_by = status["heldUpBy"].take();
                held_up_by.as_str().inspect(|cause| eprintln!("It is held up by: {cause}."));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

fn is_confirmed() -> io::Result<bool> {
    eprint!(
        "Erase them, and all matching dead letters and other copies? This cannot be undone. [y/N] "
    );
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}
