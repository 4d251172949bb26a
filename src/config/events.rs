//! Users' own types, record kinds and rules, compiled.

use std::path::PathBuf;

use super::{Check, Settings, sources::read_text};
use crate::event::{Catalog, Classifier, EventLimits, Expression, Rule, Schema};

/// The pipeline's own exchanges, and RabbitMQ's, cannot also be a kind's.
const RESERVED_EXCHANGES: [&str; 3] = ["events", "events.dlx", "facts"];

pub(super) fn catalog(settings: &Settings, check: &mut Check<'_>) -> Catalog {
    let limits = settings.limits;
    let bytes = limits.event_bytes.as_u64() as usize;
    let mut catalog = Catalog::new(EventLimits { bytes, depth: limits.depth });
    for (name, declared) in &settings.types {
        let schema = schema(check, ["types", name], declared.schema.as_ref());
        check.take(&["types", name], catalog.declare_type(name, schema));
    }
    for (kind, declared) in &settings.records {
        let schema = schema(check, ["records", kind], declared.schema.as_ref());
        check.take(&["records", kind], catalog.declare_kind(kind, schema));
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte);
        let usable = |name: &str| {
            let reserved = RESERVED_EXCHANGES.contains(&name) || name.starts_with("amq.");
            !reserved && name.len() <= 200 && name.bytes().all(allowed)
        };
        if !declared.exchange.as_deref().is_none_or(usable) {
            let detail = "must be up to 200 letters, digits and - _ . : and none of events, events.dlx, facts and amq.*";
            check.fault(&["records", kind, "exchange"], detail);
        }
    }
    catalog
}

fn schema(
    check: &mut Check<'_>,
    [section, name]: [&str; 2],
    file: Option<&PathBuf>,
) -> Option<Schema> {
    let file = check.folder.join(file?);
    let schema = read_text(&file)
        .and_then(|text| {
            serde_json::from_str(&text).map_err(|error| format!("is not JSON: {error}"))
        })
        .and_then(|json| {
            Schema::compile(&json).map_err(|e| format!("is not a usable JSON Schema: {e}"))
        });
    check.take(
        &[section, name, "schema"],
        schema.map_err(|cause| format!("{} {cause}", file.display())),
    )
}

pub(super) fn classifier(settings: &Settings, check: &mut Check<'_>) -> Classifier {
    let rules = settings.rules.iter().enumerate().filter_map(|(index, rule)| {
        let index = index.to_string();
        if rule.classification.is_none() && rule.tags.is_empty() {
            check
                .fault(&["rules", &index, "classification"], "is needed, unless the rule has tags");
        }
        let source = rule.when.as_deref().ok_or_else(|| "is required".to_owned());
        let when = source.and_then(|source| Expression::compile(source, Classifier::VARIABLE));
        Some(Rule {
            when: check.take(&["rules", &index, "when"], when)?,
            classification: rule.classification.unwrap_or_default(),
            tags: rule.tags.clone(),
        })
    });
    Classifier::new(rules.collect())
}
