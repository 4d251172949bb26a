//! Which entries a subscriber wants.

use crate::{
    broker::topology,
    event::{Catalog, Classification, Entry, Fact, Filter},
};

#[derive(Clone, Default)]
pub struct Selection {
    pub filter: Filter,
    /// None means any routing key.
    pub bindings: Vec<String>,
}

impl Selection {
    pub fn is_everything(&self) -> bool {
        self.filter.is_empty() && self.binds_everything()
    }

    pub fn binds_everything(&self) -> bool {
        self.bindings.is_empty() || self.bindings.iter().any(|binding| binding == "#")
    }

    pub fn binds(&self, entry: &Entry) -> bool {
        self.binds_everything() || {
            let key = Fact::routing_key_of(entry);
            self.bindings.iter().any(|binding| topology::matches(binding, &key))
        }
    }

    pub fn wants(&self, entry: &Entry) -> bool {
        self.filter.matches(entry) && self.binds(entry)
    }
}

/// With a catalog, it also refuses a binding that no routing key can match.
pub(super) fn check_binding(binding: &str, catalog: Option<&Catalog>) -> Result<(), String> {
    let is_whole_word = |word: &str| word.len() == 1 || !word.contains(['*', '#']);
    if !(1..=255).contains(&binding.len()) || !binding.split('.').all(is_whole_word) {
        return Err(format!(
            "{binding:?} must be 1 to 255 bytes, with * and # only as whole words between dots"
        ));
    }
    let Some(catalog) = catalog else { return Ok(()) };
    let matches_kind = |kind| topology::matches(binding, &Fact::record_routing_key(kind));
    if catalog.kinds().any(matches_kind) || can_match_an_event(binding) {
        return Ok(());
    }
    Err(format!(
        "{binding:?} can match no routing key. They are event.CLASSIFICATION.TYPE, and KIND.changed \
         for a declared record kind. Did you mean {:?}?",
        likely_meant(binding, catalog)
    ))
}

/// A type can be any words, so it is enough to try the ones that the binding itself ends in.
fn can_match_an_event(binding: &str) -> bool {
    let words: Vec<&str> = binding.split('.').collect();
    (0..words.len()).any(|start| {
        let type_name = words[start..].join(".").replace(['*', '#'], "x");
        let key = |class: Classification| format!("event.{}.{type_name}", class.as_str());
        Classification::ALL.into_iter().any(|class| topology::matches(binding, &key(class)))
    })
}

fn likely_meant(binding: &str, catalog: &Catalog) -> String {
    let rest = binding.strip_prefix("event.").unwrap_or(binding);
    let first_word = rest.split('.').next().unwrap_or(rest);
    if rest == "*" {
        "#".into()
    } else if rest.parse::<Classification>().is_ok() {
        format!("event.{rest}.#")
    } else if first_word.parse::<Classification>().is_ok() {
        format!("event.{rest}")
    } else if rest == binding && catalog.has_kind(first_word) && binding.matches('.').count() == 0 {
        Fact::record_routing_key(first_word)
    } else {
        format!(
            "event.*.{}",
            rest.strip_suffix(".*").map_or(rest.into(), |prefix| format!("{prefix}.#"))
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::EventLimits;

    #[test]
    fn a_binding_that_can_never_match_is_refused_with_one_that_can() {
        let mut catalog = Catalog::new(EventLimits { bytes: 1, depth: 1 });
        catalog.declare_kind("order", None).unwrap();
        let check = |binding: &str| check_binding(binding, Some(&catalog));
        for good in [
            "#",
            "*.changed",
            "order.*",
            "#.paid",
            "event.#",
            "*.*.a.b",
            "event.*.#.a",
            "#.normal.*",
        ] {
            assert_eq!(check(good), Ok(()), "{good}");
        }
        for (bad, meant) in [
            ("invoice.*", "event.*.invoice.#"),
            ("invoice.paid", "event.*.invoice.paid"),
            ("event.sensor", "event.*.sensor"),
            ("event.critical", "event.critical.#"),
            ("critical.#", "event.critical.#"),
            ("order", "order.changed"),
            ("event.*", "#"),
            ("*", "#"),
        ] {
            assert!(check(bad).unwrap_err().ends_with(&format!("{meant:?}?")), "{:?}", check(bad));
            assert_eq!(check(meant), Ok(()));
        }
    }
}
