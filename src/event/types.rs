//! Which event types exist, and what is declared about each.

use std::collections::{BTreeMap, HashMap};

use super::{Expression, Schema, builtin, json};

/// The type of the entries that change a record. No sender may use it.
pub const RECORD_TYPE: &str = "record";
/// The type of the events that tell of an alert's changes.
pub const ALERT_TYPE: &str = "throughline.alert";
/// The type of the events that tell of a subscriber's trouble.
pub const SUBSCRIBER_TYPE: &str = "throughline.subscriber";
/// The type of the events that list erased seqs.
pub const ERASED_TYPE: &str = "throughline.erased";
/// Of the events that Throughline writes itself.
const RESERVED_PREFIX: &str = "throughline.";
/// Leaves room for the rest of a routing key, which is limited to 255 bytes.
const MAX_NAME_BYTES: usize = 200;

/// What the configuration says about a type, or about all types with a prefix.
#[derive(Default)]
pub struct Declaration {
    pub schema: Option<Schema>,
    /// Gives an event its subject.
    pub subject: Option<Expression>,
    pub is_disabled: bool,
}

/// What applies to one type name.
#[derive(Default)]
pub(super) struct TypeRules<'a> {
    pub built_in: Option<builtin::PayloadReader>,
    pub schema: Option<&'a Schema>,
    pub subject: Option<&'a Expression>,
}

struct Prefix {
    text: String,
    lowercase: String,
    declaration: Declaration,
}

pub struct Types {
    names: BTreeMap<String, Declaration>,
    /// Longest first, so that the first match is the most specific.
    prefixes: Vec<Prefix>,
    /// Every built-in and declared name, by its lower-case form.
    spellings: HashMap<String, String>,
}

impl Default for Types {
    fn default() -> Self {
        let built_in = builtin::TYPES.iter().map(|(name, _)| *name).chain([RECORD_TYPE]);
        let spellings = built_in.map(|name| (name.into(), name.into())).collect();
        Self { names: BTreeMap::new(), prefixes: Vec::new(), spellings }
    }
}

impl Types {
    /// Declares a name, or a prefix followed by `*`. For a built-in type, the schema applies in
    /// addition to the built-in rules.
    pub fn declare(&mut self, name: &str, declaration: Declaration) -> Result<(), String> {
        check_name(name)?;
        match name.split_once('*') {
            None => {
                self.spellings.entry(name.to_lowercase()).or_insert_with(|| name.into());
                self.names.insert(name.into(), declaration);
            }
            Some((text, "")) => {
                let at = self.prefixes.partition_point(|other| other.text.len() > text.len());
                let prefix =
                    Prefix { text: text.into(), lowercase: text.to_lowercase(), declaration };
                self.prefixes.insert(at, prefix);
            }
            Some(_) => return Err("may have a * only at its end".into()),
        }
        Ok(())
    }

    /// The error says why no event may have this type.
    pub(super) fn rules_for(&self, name: &str) -> Result<TypeRules<'_>, String> {
        check_name(name)?;
        if name.contains('*') {
            return Err("must not contain *, which filters use for a prefix".into());
        }
        let built_in =
            builtin::TYPES.iter().find(|(known, _)| *known == name).map(|(_, read)| *read);
        let exact = self.names.get(name);
        if built_in.is_none() && exact.is_none() {
            self.check_spelling(name)?;
        }
        let prefixes = self
            .prefixes
            .iter()
            .filter(|prefix| built_in.is_none() && name.starts_with(&prefix.text));
        let mut declarations = exact.into_iter().chain(prefixes.map(|prefix| &prefix.declaration));
        match declarations.clone().next() {
            Some(nearest) if !nearest.is_disabled => Ok(TypeRules {
                built_in,
                schema: nearest.schema.as_ref(),
                subject: declarations.find_map(|declaration| declaration.subject.as_ref()),
            }),
            None if built_in.is_some() => Ok(TypeRules { built_in, ..TypeRules::default() }),
            _ if exact.is_some() || declarations.count() > 1 => {
                Err(format!("{} is disabled in the configuration", json::to_string(name)))
            }
            _ => Err(format!(
                "{0} is not declared. Use pipeline, sensor, app or log, or add the line \
                 [types.{0}] to the configuration file",
                json::to_string(name)
            )),
        }
    }

    /// `Sensor` would otherwise be taken as a new type, and pass by the checks and rules of `sensor`.
    fn check_spelling(&self, name: &str) -> Result<(), String> {
        let lowercase = name.to_lowercase();
        let is_miscased = |prefix: &&Prefix| lowercase.starts_with(&prefix.lowercase);
        let longer = self.prefixes.iter().take_while(|prefix| !name.starts_with(&prefix.text));
        let matched = self.prefixes.get(longer.clone().count()).map(|prefix| &prefix.lowercase);
        let prefix = longer.filter(|prefix| Some(&prefix.lowercase) != matched).find(is_miscased);
        let meant = self.spellings.get(&lowercase).cloned();
        match meant.or_else(|| prefix.map(|prefix| format!("{}*", prefix.text))) {
            Some(meant) => {
                Err(format!("differs from {} only in letter case", json::to_string(&meant)))
            }
            None => Ok(()),
        }
    }
}

fn check_name(name: &str) -> Result<(), String> {
    if name == RECORD_TYPE {
        return Err("is reserved: records are written with PUT /records/{kind}/{id}".into());
    }
    if name
        .get(..RESERVED_PREFIX.len())
        .is_some_and(|start| start.eq_ignore_ascii_case(RESERVED_PREFIX))
    {
        return Err(format!("is reserved, as is every type that begins with {RESERVED_PREFIX}"));
    }
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        return Err(format!("must be 1 to {MAX_NAME_BYTES} bytes, with no control characters"));
    }
    if name.trim() != name {
        return Err("must not begin or end with a space".into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn types(declared: &[(&str, bool)]) -> Types {
        let mut types = Types::default();
        for (name, is_enabled) in declared {
            types
                .declare(name, Declaration { is_disabled: !is_enabled, ..Default::default() })
                .unwrap();
        }
        types
    }

    #[test]
    fn any_name_is_taken_unless_it_is_reserved_disabled_or_a_misspelling() {
        let open = types(&[
            ("*", true),
            ("Größe", true),
            ("invoice.*", true),
            ("INVOICE.*", true),
            ("old.*", false),
            ("app", false),
        ]);
        let strict = types(&[("*", false), ("deploy", true)]);
        for (types, name, refusal) in [
            (&open, "anything at all", None),
            (&open, "invoice.Paid", None),
            (&open, "INVOICE.paid", None),
            (&open, "throughline", None),
            (&open, "Invoice.paid", Some("only in letter case")),
            (&open, "Sensor", Some(r#"from "sensor""#)),
            (&open, "RECORD", Some(r#"from "record""#)),
            (&open, "GRÖßE", Some(r#"from "Größe""#)),
            (&open, "sensor ", Some("a space")),
            (&open, "Throughline.alert", Some("reserved")),
            (&open, "old.thing", Some("disabled")),
            (&open, "app", Some("disabled")),
            (&strict, "deploy", None),
            (&strict, "sensor", None),
            (&strict, "other", Some("is not declared")),
        ] {
            match (types.rules_for(name).err(), refusal) {
                (Some(error), Some(words)) => assert!(error.contains(words), "{name}: {error}"),
                (error, words) => assert_eq!(error.as_deref(), words, "{name}"),
            }
        }
    }
}
