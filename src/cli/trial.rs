//! `throughline try`: runs a rule or an alert here, over a node's history. It only reads.

use std::{ops::ControlFlow, path::Path};

use reqwest::Method;
use serde_json::{Map, Value, value::RawValue};
use uuid::Uuid;

use super::{
    Failure, Remote,
    alerts::{self, AlertArgs},
    client::{Client, fetch, parse},
    entries,
    filter::FilterArgs,
    listing::{self, cell},
    output::{self, printable},
};
use crate::{
    app::Setup,
    config::{AlertSettings, AlertSpec, Environment},
    event::{
        Classification, Classifier, Entry, Expression, RECORD_TYPE, Refusal, Rule, Variable, json,
        time,
    },
    features::alerts::{Change, Tracker},
};

#[derive(clap::Args)]
pub(super) struct Trial {
    #[command(subcommand)]
    subject: Subject,
    #[command(flatten)]
    remote: Remote,
}

#[derive(clap::Subcommand)]
enum Subject {
    /// Print the stored events that a rule would have matched
    Rule {
        /// The rule's `when`, in CEL
        when: String,
        #[command(flatten)]
        filter: FilterArgs,
    },
    /// Print the changes that an alert would have gone through
    Alert {
        /// One of the --config file, or else of the node. Options override its settings
        name: Option<String>,
        #[command(flatten)]
        settings: AlertArgs,
    },
}

impl Trial {
    pub async fn run(self, file: Option<&Path>, environment: &Environment) -> Result<(), Failure> {
        let client = self.remote.connect()?;
        match self.subject {
            Subject::Rule { when, filter } => try_rule(&client, &when, filter).await,
            Subject::Alert { name, settings } => {
                let in_file = file.map(|file| Setup::load(Some(file), environment)).transpose()?;
                let known = match (
                    &name,
                    in_file.zip(name.as_ref()).and_then(|(setup, name)| {
                        setup.streams().find_map(|stream| stream.config.alerts.get(name).cloned())
                    }),
                ) {
                    (_, Some(spec)) => parse(json::to_string(&spec.settings).as_bytes())?,
                    (Some(name), None) => parse(
                        &fetch(client.request(Method::GET, &[alerts::PATH, name], &[])).await?,
                    )?,
                    (None, None) => Value::Null,
                };
                let spec = AlertSpec::compile(
                    name.as_deref().unwrap_or("trial"),
                    overlay(settings.into_json(), &known)?,
                );
                try_alert(&client, &spec.map_err(|wrong| Failure::new(Refusal::from(vec![wrong])))?)
                    .await
            }
        }
    }
}

/// Fills what the options leave out from a known alert.
fn overlay(mut given: Value, known: &Value) -> Result<AlertSettings, Failure> {
    let has_trigger = !given["above"].is_null() || !given["silent_for"].is_null();
    let inherited =
        if has_trigger { &["by"][..] } else { &["by", "above", "window", "silent_for"] };
    for name in inherited.iter().filter(|name| given[**name].is_null()).collect::<Vec<_>>() {
        given[name] = known[name].clone();
    }
    let conditions = [&known["filter"], &given["filter"]].into_iter().filter_map(Value::as_object);
    given["filter"] = conditions.flat_map(Map::clone).collect::<Map<_, _>>().into();
    serde_json::from_value(given).map_err(Failure::new)
}

async fn each_page(
    client: &Client,
    mut query: Vec<(&str, String)>,
    mut visit: impl FnMut(Vec<(Entry, &RawValue)>) -> Result<(), Failure>,
) -> Result<(), Failure> {
    query.extend([("after", "0".into()), ("limit", "1000".into())]);
    listing::each_page(client, &["events"], query, "after", |page| {
        let parsed = page.iter().map(|text| Ok((parse(text.get().as_bytes())?, &**text)));
        visit(parsed.collect::<Result<_, Failure>>()?).map(ControlFlow::Continue)
    })
    .await
}

async fn try_rule(client: &Client, when: &str, filter: FilterArgs) -> Result<(), Failure> {
    let when = Expression::checked(when, &Variable::EVENT)
        .map_err(|cause| Failure::new(format!("the rule {cause}")))?;
    let classifier = Classifier::new(vec![Rule {
        when,
        classification: Classification::Critical,
        tags: Vec::new(),
    }]);
    let (mut events, mut matched, mut failed, mut first_failure) = (0, 0, 0, None);
    each_page(client, filter.into_query(), |page| {
        for (mut entry, text) in
            page.into_iter().filter(|(entry, _)| entry.raw.type_name != RECORD_TYPE)
        {
            let seq = entry.seq();
            (events, entry.processed.classification) = (events + 1, Classification::Normal);
            classifier.apply(&mut entry, |_, cause| {
                failed += 1;
                first_failure
                    .get_or_insert_with(|| format!(", first at seq {seq}: {}", printable(&cause)));
            });
            if entry.processed.classification == Classification::Critical {
                matched += 1;
                entries::print(text)?;
            }
        }
        Ok(())
    })
    .await?;
    eprintln!(
        "It matches {matched} of {events} events, and fails on {failed}{}",
        first_failure.unwrap_or_default()
    );
    Ok(())
}

async fn try_alert(client: &Client, spec: &AlertSpec) -> Result<(), Failure> {
    let filter: Map<String, Value> = parse(json::to_string(&spec.settings.filter).as_bytes())?;
    let query = filter.iter().flat_map(|(name, given)| {
        let values = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
        values.iter().map(|value| (name.as_str(), cell(value)))
    });
    let (mut tracker, mut events, mut firings) = (Tracker::default(), 0, 0);
    let mut print = |mut changes: Vec<Change>| {
        changes.sort_by_key(|change| change.at);
        firings += changes.iter().filter(|change| change.is_firing).count();
        changes.iter().try_for_each(|change| print_change(spec, change))
    };
    each_page(client, query.collect(), |page| {
        let mut changes = Vec::new();
        page.iter().for_each(|(entry, _)| tracker.observe(spec, entry, &mut changes));
        if let Some((last, _)) = page.last() {
            tracker.pass_time(
                spec.trigger,
                last.processed.received_at.as_millisecond(),
                &mut changes,
            );
        }
        events += page.len();
        print(changes)
    })
    .await?;
    let (end, mut changes) =
        (spec.filter.until.unwrap_or(time::now()).min(time::now()), Vec::new());
    tracker.pass_time(spec.trigger, end.as_millisecond(), &mut changes);
    print(changes)?;
    let limit =
        if tracker.full_at.is_some() { ", and had no room for some of their keys" } else { "" };
    eprintln!("It would have fired {firings} times on {events} events{limit}");
    Ok(())
}

fn print_change(spec: &AlertSpec, change: &Change) -> Result<(), Failure> {
    let Entry { raw, processed, .. } =
        change.to_draft(spec, Uuid::nil()).map_err(Failure::new)?.entry;
    if !output::is_terminal() {
        return output::line(format_args!(
            r#"{{"timestamp":"{}","payload":{}}}"#,
            raw.timestamp,
            raw.payload.view().get()
        ));
    }
    let state = if change.is_firing { "firing" } else { "resolved" };
    output::line(format_args!(
        "{:.3}  {state:<8}  {}",
        raw.timestamp,
        printable(&processed.subject.unwrap_or_default())
    ))
}
