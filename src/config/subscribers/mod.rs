//! Subscribers, from the file and over HTTP. Both take the same settings, under the same checks.

mod selection;
mod settings;
mod spec;

use std::sync::Arc;

use serde_json::{Map, Value};

use super::{Checker, Settings, extract::extract, sources::Source, values::plain_name};
use crate::event::{Catalog, Refusal, Violation};
pub use selection::Selection;
pub use settings::{DeliveryOrder, HandlerName, SubscriberSettings};
pub use spec::{HandlerSpec, SubscriberSpec, WebhookSpec, http_url, signing_key};

/// A disabled `log` or `audit` is left out, and so is any disabled one whose settings are wrong.
pub(super) fn specs(
    settings: &Settings,
    catalog: &Catalog,
    check: &mut Checker<'_>,
) -> Vec<Arc<SubscriberSpec>> {
    let mut specs = Vec::new();
    for (name, given) in &settings.subscribers {
        let spec = if given.enabled == Some(false) {
            check
                .without_reporting(|check| from_file(name, given, catalog, check))
                .flatten()
                .filter(|spec| !spec.has_queue())
        } else {
            from_file(name, given, catalog, check)
        };
        specs.extend(spec.map(Arc::new));
    }
    specs
}

fn from_file(
    name: &str,
    given: &SubscriberSettings,
    catalog: &Catalog,
    check: &mut Checker<'_>,
) -> Option<SubscriberSpec> {
    check.ok_or_report(&["subscribers", name], plain_name(name));
    let mut resolved = given.clone();
    if given.handler == Some(HandlerName::Webhook) {
        let mut secret = |setting, value: &Option<_>, variable: &Option<_>| {
            let found =
                check.secret(["subscribers", name, setting], value.as_ref(), variable.as_ref());
            found.map(|(_, secret)| secret.into())
        };
        resolved.url = secret("url", &given.url, &given.url_env);
        resolved.secret = secret("secret", &given.secret, &given.secret_env);
    } else if given.url_env.is_some() {
        check.report(&["subscribers", name, "url_env"], "needs the handler webhook");
    }

    let mut errors = Vec::new();
    let spec = SubscriberSpec::compile(name, resolved, Some(catalog), &mut errors);
    for Violation { pointer, detail } in errors {
        let setting = match pointer.as_str() {
            "/url" if given.url_env.is_some() => "/url_env",
            "/secret" if given.secret_env.is_some() => "/secret_env",
            other => other,
        };
        let path: Vec<&str> =
            ["subscribers", name].into_iter().chain(setting.split('/').skip(1)).collect();
        check.report(&path, detail);
    }
    spec
}

impl SubscriberSpec {
    /// Settings from the store come without a catalog: see [`Self::compile`].
    pub fn from_json(
        name: &str,
        json: &Map<String, Value>,
        catalog: Option<&Catalog>,
    ) -> Result<Self, Refusal> {
        let mut errors = Vec::new();
        let value = figment::value::Value::serialize(json);
        let source =
            Source::new("the request", value.map_err(|_| Refusal::invalid("", "cannot be read"))?);
        let settings = extract(vec![source], |path, detail| {
            let pointer: String =
                path.iter().map(|name| Violation::at_member(name, "").pointer).collect();
            errors.push(Violation::new(pointer, detail));
        });
        let spec =
            settings.and_then(|settings| Self::compile(name, settings, catalog, &mut errors));
        // A setting that was removed as wrong is then also reported as missing.
        let mut seen = std::collections::HashSet::new();
        errors.retain(|error| seen.insert(error.pointer.clone()));
        spec.filter(|_| errors.is_empty()).ok_or_else(|| errors.into())
    }
}
