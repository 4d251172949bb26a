//! A subscriber's settings, as options.

use std::path::PathBuf;

use serde_json::{Map, Value};

use crate::cli::{Failure, filter::FilterArgs, input};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("handler").required(true).multiple(true).args(["webhook", "pull", "settings"]))]
pub(super) struct Settings {
    /// POST each fact to this URL
    #[arg(long, value_name = "URL", conflicts_with = "pull")]
    webhook: Option<String>,
    /// Keep the facts for workers to pull
    #[arg(long)]
    pull: bool,
    /// A JSON file of any settings, or - for standard input. Options override it
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// Where a new one starts; 0 is all history [default: the head]
    #[arg(long, value_name = "SEQ")]
    after: Option<u64>,
    /// Keep the order of the whole log, of each subject, or none [default: true]
    #[arg(long, value_parser = ["true", "subject", "false"])]
    ordered: Option<String>,
    /// The most requests in flight [default: 16]
    #[arg(long)]
    concurrency: Option<u64>,
    /// The most facts in one request [default: 1]
    #[arg(long)]
    batch: Option<u64>,
    /// The most requests to a webhook, such as 5/s
    #[arg(long)]
    rate: Option<String>,
    #[command(flatten)]
    filter: FilterArgs,
}

impl Settings {
    pub fn into_json(self) -> Result<Value, Failure> {
        let mut settings: Map<String, Value> = match &self.settings {
            Some(path) => serde_json::from_reader(input::open(path)?.0).map_err(|error| {
                Failure::new(format!("{} is not a JSON object: {error}", path.display()))
            })?,
            None => Map::new(),
        };
        let handler = self.webhook.as_ref().map(|_| "webhook").or(self.pull.then_some("pull"));
        let ordered =
            self.ordered.map(|text| text.parse::<bool>().map_or_else(|_| text.into(), Value::Bool));
        let filter = self.filter.into_json();
        // With no file, no filter means everything, as it does for `tail`.
        let filter = (!filter.is_empty() || self.settings.is_none()).then(|| filter.into());
        let options: [(_, Option<Value>); 8] = [
            ("handler", handler.map(Into::into)),
            ("url", self.webhook.map(Into::into)),
            ("after", self.after.map(Into::into)),
            ("ordered", ordered),
            ("concurrency", self.concurrency.map(Into::into)),
            ("batch", self.batch.map(Into::into)),
            ("rate", self.rate.map(Into::into)),
            ("filter", filter),
        ];
        settings
            .extend(options.into_iter().filter_map(|(name, value)| Some((name.into(), value?))));
        Ok(settings.into())
    }
}
