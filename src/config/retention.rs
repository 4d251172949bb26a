//! The settings of retention. They delete data, so a value that more likely means something else is
//! refused.

use std::time::Duration;

use bytesize::ByteSize;
use garde::Validate;
use serde::Deserialize;

use super::{
    Checker,
    values::{duration, duration_within},
};

const MIN_BYTES: ByteSize = ByteSize::mb(1);

#[derive(Clone, Copy, Debug, Default, Deserialize, Validate)]
#[serde(expecting = "a table", deny_unknown_fields)]
#[garde(allow_unvalidated)]
pub struct Retention {
    #[serde(default, deserialize_with = "duration")]
    pub max_age: Option<Duration>,
    pub max_bytes: Option<ByteSize>,
    /// The minimum is still well above the time for which an appender trusts its cached head.
    #[serde(default, deserialize_with = "duration")]
    #[garde(inner(custom(duration_within("5s", "1h"))))]
    pub min_age: Option<Duration>,
    #[serde(default, deserialize_with = "duration")]
    pub audit_max_age: Option<Duration>,
    #[serde(default, deserialize_with = "duration")]
    pub dead_letters_max_age: Option<Duration>,
}

impl Retention {
    /// A stream's settings, with the one that it inherits from those of `main`.
    pub(super) fn inheriting(self, main: Self) -> Self {
        Self { min_age: self.min_age.or(main.min_age), ..self }
    }

    pub(super) fn check(self, table: &[&str], check: &mut Checker<'_>) {
        let mut report = |name, detail: String| check.report(&[table, &[name]].concat(), detail);
        let ages = [
            ("max_age", self.max_age),
            ("audit_max_age", self.audit_max_age),
            ("dead_letters_max_age", self.dead_letters_max_age),
        ];
        for (name, _) in ages.into_iter().filter(|(_, age)| *age == Some(Duration::ZERO)) {
            report(name, "of 0 would delete everything. For no limit, leave it out".into());
        }
        if let Some((max_age, min_age)) = self.max_age.zip(self.min_age)
            && max_age < min_age
        {
            let min_age = humantime::format_duration(min_age);
            let detail = format!(
                r#"must be at least min_age, which is {min_age}. "1m" is a minute: for a month, write "30d""#
            );
            report("max_age", detail);
        }
        if self.max_bytes.is_some_and(|size| size < MIN_BYTES) {
            let detail = r#"must be at least "1MB". Write its unit, as in "50GB". For no limit, leave it out"#;
            report("max_bytes", detail.into());
        }
    }
}
