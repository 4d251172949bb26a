//! The types and record kinds that exist, and the limits on one event.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::{
    Refusal, Schema, Types,
    builtin::{self, Checks},
    json::{Compact, JsonRef},
};

#[derive(Clone, Copy, Debug)]
pub struct EventLimits {
    pub bytes: usize,
    pub depth: usize,
}

/// The single validator for events from every source: HTTP, AMQP and replay.
pub struct Catalog {
    pub limits: EventLimits,
    pub types: Types,
    kinds: BTreeMap<String, Option<Schema>>,
}

impl Catalog {
    pub fn new(limits: EventLimits) -> Self {
        Self { limits, types: Types::default(), kinds: BTreeMap::new() }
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
        match self.kinds.get(kind) {
            Some(Some(schema)) => schema.check(value, "", &mut violations),
            _ if kind == "order" => {
                builtin::order(value, &mut Checks { parent: "", violations: &mut violations });
            }
            _ => {}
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
}
