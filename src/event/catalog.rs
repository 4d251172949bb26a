//! The types and record kinds that exist, and the limits on one event.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::{
    Refusal, Schema, Violation,
    builtin::{self, Checks, PayloadInfo},
    json::{self, Compact, JsonRef},
};

/// The type of the entries that change a record. No sender may use it.
pub const RECORD_TYPE: &str = "record";
/// Leaves room for the rest of a routing key, which is limited to 255 bytes.
const MAX_TYPE_BYTES: usize = 200;

#[derive(Clone, Copy, Debug)]
pub struct EventLimits {
    pub bytes: usize,
    pub depth: usize,
}

/// The single validator for events from every source: HTTP, AMQP and replay.
pub struct Catalog {
    pub limits: EventLimits,
    types: BTreeMap<String, Option<Schema>>,
    /// Longest first, so that the first match is the most specific.
    prefixes: Vec<(String, Option<Schema>)>,
    kinds: BTreeMap<String, Option<Schema>>,
}

impl Catalog {
    pub fn new(limits: EventLimits) -> Self {
        Self { limits, types: BTreeMap::new(), prefixes: Vec::new(), kinds: BTreeMap::new() }
    }

    /// Declares a type name, or a prefix followed by `*`. For a built-in type, the schema applies
    /// in addition to the built-in rules.
    pub fn declare_type(&mut self, name: &str, schema: Option<Schema>) -> Result<(), String> {
        check_type_name(name)?;
        match name.split_once('*') {
            None => drop(self.types.insert(name.to_owned(), schema)),
            Some((prefix, "")) => {
                let at = self.prefixes.partition_point(|(other, _)| other.len() > prefix.len());
                self.prefixes.insert(at, (prefix.to_owned(), schema));
            }
            Some(_) => return Err("may have a * only at its end".into()),
        }
        Ok(())
    }

    pub fn declare_kind(&mut self, kind: &str, schema: Option<Schema>) -> Result<(), String> {
        let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-');
        if !(1..=64).contains(&kind.len()) || !kind.bytes().all(allowed) {
            return Err("must be named by 1 to 64 of a-z, 0-9, _ and -".into());
        }
        self.kinds.insert(kind.to_owned(), schema);
        Ok(())
    }

    pub fn kinds(&self) -> impl Iterator<Item = &str> {
        self.kinds.keys().map(String::as_str)
    }

    pub fn has_kind(&self, kind: &str) -> bool {
        self.kinds.contains_key(kind)
    }

    pub fn compact<'a>(&self, raw: &'a RawValue) -> Result<Compact<'a>, Refusal> {
        Ok(Compact::new(raw, self.limits.depth)?)
    }

    /// Checks the value of a record.
    pub fn check_record(&self, kind: &str, value: JsonRef<'_>) -> Result<(), Refusal> {
        self.check_size(value.get().len())?;
        if value.is_null() {
            return Err(Refusal::invalid("", "must not be null: DELETE removes a record"));
        }
        let mut violations = Vec::new();
        if kind == "order" {
            builtin::order(value, &mut Checks { parent: "", violations: &mut violations });
        }
        if let Some(Some(schema)) = self.kinds.get(kind) {
            schema.check(value, "", &mut violations);
        }
        if violations.is_empty() { Ok(()) } else { Err(violations.into()) }
    }

    pub(super) fn check_size(&self, bytes: usize) -> Result<(), Refusal> {
        let max_bytes = self.limits.bytes;
        if bytes > max_bytes {
            return Err(Refusal::too_large(format!(
                "is {bytes} bytes long, past the limit of {max_bytes} (limits.event_bytes)"
            )));
        }
        Ok(())
    }

    /// Checks a type's name, and the payload if there is one.
    pub(super) fn check_payload<'a>(
        &self,
        name: &str,
        payload: Option<JsonRef<'a>>,
        violations: &mut Vec<Violation>,
    ) -> Option<PayloadInfo<'a>> {
        let reader = builtin::TYPES.iter().find(|(known, _)| *known == name).map(|(_, read)| read);
        let by_prefix = || {
            let mut prefixes = self.prefixes.iter().filter(|_| reader.is_none());
            prefixes.find(|(prefix, _)| name.starts_with(prefix)).map(|(_, schema)| schema)
        };
        let declared = self.types.get(name).or_else(by_prefix);
        let known = check_type_name(name).and_then(|()| match (reader, declared) {
            _ if name.contains('*') => {
                Err("must not contain *, which filters use for a prefix".into())
            }
            (None, None) => Err(format!(
                "{0} is not declared. Use pipeline, sensor, app or log, or add the line \
                 [types.{0}] to the configuration file",
                json::to_string(name)
            )),
            _ => Ok(()),
        });
        if let Err(detail) = known {
            violations.push(Violation::new("/type", detail));
            return None;
        }
        let payload = payload?;
        if let Some(Some(schema)) = declared {
            schema.check(payload, "/payload", violations);
        }
        let mut checks = Checks { parent: "/payload", violations };
        Some(reader.map(|read| read(payload, &mut checks)).unwrap_or_default())
    }
}

fn check_type_name(name: &str) -> Result<(), String> {
    if name == RECORD_TYPE {
        return Err("is reserved: records are written with PUT /records/{kind}/{id}".into());
    }
    if name.is_empty() || name.len() > MAX_TYPE_BYTES || name.contains(char::is_control) {
        return Err(format!("must be 1 to {MAX_TYPE_BYTES} bytes, with no control characters"));
    }
    Ok(())
}
