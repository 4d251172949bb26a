//! A user's JSON Schema.

use jsonschema::{Validator, error::ValidationErrorKind, json::JsonText};

use super::{Refusal, Violation, excerpt, json::JsonRef};

pub struct Schema(Validator<JsonText>);

impl Schema {
    /// A `$ref` to anything outside the schema is an error: nothing is ever fetched.
    pub fn compile(schema: &serde_json::Value) -> Result<Self, String> {
        let options = jsonschema::options_for::<JsonText>().offline();
        options.should_validate_formats(true).build(schema).map(Self).map_err(|error| {
            match error.instance_path().as_str() {
                "" => error.to_string(),
                pointer => format!("at {pointer}: {error}"),
            }
        })
    }

    /// Adds the violations of `value`, which is located at the JSON Pointer `parent`.
    pub(super) fn check(&self, value: JsonRef<'_>, parent: &str, violations: &mut Vec<Violation>) {
        let document = match JsonText::parse(value.get().as_bytes()) {
            Ok(document) => document,
            Err(error) => {
                let detail = format!("cannot be checked against its schema: {error}");
                return violations.push(Violation::new(parent, detail));
            }
        };
        let Err(first) = self.0.validate(document.root()) else { return };
        // Each collected error costs memory, so only the first is reported for a large value.
        let errors = match value.get().len() {
            ..=16_384 => self.0.iter_errors(document.root()).collect(),
            _ => vec![first],
        };
        violations.extend(errors.iter().take(Refusal::MAX_VIOLATIONS).map(|error| {
            let mut violation = match error.kind() {
                ValidationErrorKind::Required { property } => {
                    Violation::at_member(property.as_str().unwrap_or_default(), "is required")
                }
                _ => {
                    let cause = error.masked_with("it").to_string();
                    Violation::new("", format!("breaks the schema: {}", excerpt(&cause, 300)))
                }
            };
            let path = excerpt(error.instance_path().as_str(), 500);
            violation.pointer.insert_str(0, &format!("{parent}{path}"));
            violation
        }));
    }
}
