//! Users' own types, record kinds and rules, compiled.

use std::path::PathBuf;

use super::{Checker, Settings};
use crate::event::{
    Catalog, Classifier, Declaration, EventLimits, Expression, Rule, Schema, Variable,
};

pub(super) fn catalog(settings: &Settings, check: &mut Checker<'_>) -> Catalog {
    let limits = settings.limits;
    let bytes = limits.event_bytes.as_u64() as usize;
    let mut catalog = Catalog::new(EventLimits { bytes, depth: limits.depth });
    for (name, declared) in &settings.types {
        let schema = schema(check, ["types", name], declared.schema.as_ref());
        let compile = |source| Expression::checked(source, &Variable::EVENT);
        let subject = declared.subject.as_deref().map(compile).transpose();
        let declaration = Declaration {
            schema,
            subject: check.ok_or_report(&["types", name, "subject"], subject).flatten(),
            is_disabled: declared.enabled == Some(false),
        };
        check.ok_or_report(&["types", name], catalog.types.declare(name, declaration));
    }
    // Where undeclared types are refused, an inbound webhook declares those of its provider.
    if settings.types.get("*").is_some_and(|any| any.enabled == Some(false)) {
        let providers = settings.inbound.values().filter_map(|inbound| inbound.provider);
        let names = providers.map(|provider| format!("{}*", provider.type_prefix()));
        for name in names.filter(|name| !settings.types.contains_key(name)) {
            check.ok_or_report(&["inbound"], catalog.types.declare(&name, Declaration::default()));
        }
    }
    for (kind, declared) in &settings.records {
        let schema = schema(check, ["records", kind], declared.schema.as_ref());
        check.ok_or_report(&["records", kind], catalog.declare_kind(kind, schema));
    }
    catalog
}

fn schema(
    check: &mut Checker<'_>,
    [section, name]: [&str; 2],
    file: Option<&PathBuf>,
) -> Option<Schema> {
    let (file, text) = check.read_file(file?);
    let schema = text
        .and_then(|text| {
            serde_json::from_str(&text).map_err(|error| format!("is not JSON: {error}"))
        })
        .and_then(|json| {
            Schema::compile(&json).map_err(|e| format!("is not a usable JSON Schema: {e}"))
        });
    check.ok_or_report(
        &[section, name, "schema"],
        schema.map_err(|cause| format!("{} {cause}", file.display())),
    )
}

pub(super) fn classifier(settings: &Settings, check: &mut Checker<'_>) -> Classifier {
    let rules = settings.rules.iter().enumerate().filter_map(|(index, rule)| {
        let index = index.to_string();
        if rule.classification.is_none() && rule.tags.is_empty() {
            check.report(
                &["rules", &index, "classification"],
                "is needed, unless the rule has tags",
            );
        }
        let source = rule.when.as_deref().ok_or_else(|| "is required".to_owned());
        let when = source.and_then(|source| Expression::checked(source, &Variable::EVENT));
        Some(Rule {
            when: check.ok_or_report(&["rules", &index, "when"], when)?,
            classification: rule.classification.unwrap_or_default(),
            tags: rule.tags.clone(),
        })
    });
    Classifier::new(rules.collect())
}
