//! `throughline subscribers pull`.

use reqwest::Method;
use serde::Deserialize;
use serde_json::{json, value::RawValue};

use super::{PATH, with_json};
use crate::cli::{
    Failure,
    client::{Client, fetch, parse},
    output,
};

#[derive(clap::Args)]
pub(super) struct Pull {
    name: String,
    /// The most facts to take at a time
    #[arg(long, default_value_t = 100)]
    limit: u64,
    /// Wait for more when there are none, and do not exit
    #[arg(long, short)]
    follow: bool,
}

#[derive(Deserialize)]
struct Pulled {
    data: Vec<Box<RawValue>>,
    receipt: Option<String>,
}

impl Pull {
    pub async fn run(self, client: &Client) -> Result<(), Failure> {
        let post =
            |action, query: &[_]| client.request(Method::POST, &[PATH, &self.name, action], query);
        let wait = if self.follow { "20s" } else { "0s" };
        let query = [("limit", self.limit.to_string()), ("wait", wait.into())];
        loop {
            let Pulled { data, receipt } = parse(&fetch(post("pull", &query)).await?)?;
            match receipt {
                Some(receipt) => {
                    let written = data.iter().try_for_each(output::line);
                    let action = if written.is_ok() { "ack" } else { "nack" };
                    fetch(with_json(post(action, &[]), &json!({ "receipt": receipt }))).await?;
                    written?;
                }
                None if self.follow => {}
                None => return Ok(()),
            }
        }
    }
}
