//! `throughline search`, `counts` and `latest`.

use std::{ops::ControlFlow, time::Duration};

use serde_json::Value;

use super::{
    Failure, Remote, entries,
    filter::FilterArgs,
    listing::{self, each_page},
};

/// A question that the index cannot help with reads the whole log.
const ANSWER_TIMEOUT: Duration = Duration::from_hours(1);

#[derive(clap::Args)]
pub(super) struct Search {
    /// Words that must all occur. Those within one argument must be side by side
    #[arg(conflicts_with = "q")]
    words: Vec<String>,
    /// Print no more than this many [default: all]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    filter: FilterArgs,
}

impl Search {
    pub async fn run(self) -> Result<(), Failure> {
        let (mut query, mut left) = (self.filter.into_query(), self.limit.unwrap_or(u64::MAX));
        let quoted =
            |words: String| if words.contains('"') { words } else { format!("\"{words}\"") };
        let terms: Vec<_> = self.words.into_iter().map(quoted).collect();
        query.extend((!terms.is_empty()).then(|| ("q", terms.join(" "))));
        query.push(("limit", left.min(1000).to_string()));
        each_page(&self.remote.connect()?, &["events"], query, "before", |page| {
            for entry in page {
                entries::print(entry)?;
                left -= 1;
                if left == 0 {
                    return Ok(ControlFlow::Break(()));
                }
            }
            Ok(ControlFlow::Continue(()))
        })
        .await
    }
}

#[derive(clap::Args)]
pub(super) struct Latest {
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    filter: FilterArgs,
}

impl Latest {
    pub async fn run(self) -> Result<(), Failure> {
        let (client, mut query) =
            (self.remote.connect_with_timeout(ANSWER_TIMEOUT)?, self.filter.into_query());
        query.push(("limit", "1000".into()));
        each_page(&client, &["latest"], query, "after", |page| {
            page.iter().try_for_each(|entry| entries::print(entry)).map(ControlFlow::Continue)
        })
        .await
    }
}

#[derive(clap::Args)]
pub(super) struct Counts {
    /// Count by the events' own time, in steps such as 1m or 1d
    #[arg(long)]
    step: Option<String>,
    /// Count by type, source, subject, classification, tag, or a path such as payload.region
    #[arg(long)]
    by: Option<String>,
    /// Add the min, max and sum of the number at a path such as payload.value
    #[arg(long, value_name = "PATH")]
    value: Option<String>,
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    filter: FilterArgs,
}

impl Counts {
    pub async fn run(self) -> Result<(), Failure> {
        let (client, mut query) =
            (self.remote.connect_with_timeout(ANSWER_TIMEOUT)?, self.filter.into_query());
        let given = [("step", self.step), ("by", self.by), ("value", self.value)];
        query.extend(given.into_iter().filter_map(|(name, value)| Some((name, value?))));
        listing::list(&client, &["counts"], query, "after", row).await
    }
}

fn row(count: &Value) -> String {
    let time = count["time"].as_str().map(|time| format!("{time}  ")).unwrap_or_default();
    let figure = |name| count.get(name).map(|figure| format!("  {name} {}", listing::cell(figure)));
    let figures: String = ["min", "max", "sum"].into_iter().filter_map(figure).collect();
    format!(
        "{time}{:>10}  {:<24}{figures}",
        listing::cell(&count["count"]),
        count["key"].as_str().unwrap_or_default()
    )
}
