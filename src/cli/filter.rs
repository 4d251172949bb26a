//! The filter, as options.

use serde_json::{Map, Value};

#[derive(clap::Args)]
#[command(next_help_heading = "Filter")]
pub(super) struct FilterArgs {
    /// Only events of this type, or of a prefix that ends in *. Repeat any filter for "any of"
    #[arg(long = "type", value_name = "TYPE")]
    types: Vec<String>,
    /// Only events from this source
    #[arg(long)]
    source: Vec<String>,
    /// Only events about this subject
    #[arg(long)]
    subject: Vec<String>,
    /// Only normal, warning or critical events
    #[arg(long)]
    classification: Vec<String>,
    /// Only events with this tag
    #[arg(long)]
    tag: Vec<String>,
    /// Only events of this RFC 3339 time or later
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Only events from before this time
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// Only events for which this CEL holds, such as 'event.payload.total > 100'
    #[arg(long = "where", value_name = "CEL")]
    condition: Option<String>,
    /// Only events in which all of these words occur
    #[arg(long, short, value_name = "WORDS")]
    q: Option<String>,
}

impl FilterArgs {
    /// Those that are given, by their names in the API.
    fn conditions(self) -> impl Iterator<Item = (&'static str, Vec<String>)> {
        let all = [
            ("type", self.types),
            ("source", self.source),
            ("subject", self.subject),
            ("classification", self.classification),
            ("tag", self.tag),
            ("since", Vec::from_iter(self.since)),
            ("until", Vec::from_iter(self.until)),
            ("where", Vec::from_iter(self.condition)),
            ("q", Vec::from_iter(self.q)),
        ];
        all.into_iter().filter(|(_, values)| !values.is_empty())
    }

    pub fn into_query(self) -> Vec<(&'static str, String)> {
        let pairs =
            |(name, values): (_, Vec<String>)| values.into_iter().map(move |value| (name, value));
        self.conditions().flat_map(pairs).collect()
    }

    pub fn into_json(self) -> Map<String, Value> {
        let member = |(name, values): (&str, Vec<String>)| match <[String; 1]>::try_from(values) {
            Ok([only]) => (name.to_owned(), only.into()),
            Err(several) => (name.to_owned(), several.into()),
        };
        self.conditions().map(member).collect()
    }
}
