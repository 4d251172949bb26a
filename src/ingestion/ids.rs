//! Generates ids for events that arrive without one.

use aws_lc_rs::digest::{Context, SHA256};
use jiff::Timestamp;
use uuid::Uuid;

// Part of the contract with senders: if these change, retried requests are stored as new events.
const IDEMPOTENCY_NAMESPACE: Uuid = uuid::uuid!("6f1d2a5e-93c4-4b7a-8e0d-5a7c31b9f246");
const FINGERPRINT_NAMESPACE: Uuid = uuid::uuid!("3a9c64d1-0e72-4f5b-b8c3-e12d95a7f480");

/// The id of a request's event that is the same each time that the request is repeated.
pub(super) fn idempotent(key: &[u8], index: usize, source: &str) -> Uuid {
    let scope = format!("{index}:{}:{source}", source.len());
    Uuid::new_v5(&IDEMPOTENCY_NAMESPACE, &[scope.as_bytes(), key].concat())
}

/// Recognises a request of log records that is sent again, byte for byte.
#[derive(Clone, Copy)]
pub(super) struct Fingerprint(Uuid);

impl Fingerprint {
    pub fn of(body: &[u8], mapping: &str) -> Self {
        let mut hash = Context::new(&SHA256);
        hash.update(body);
        hash.update(mapping.as_bytes());
        Self(Uuid::new_v5(&FINGERPRINT_NAMESPACE, hash.finish().as_ref()))
    }

    pub fn id(self, index: usize, source: &str) -> Uuid {
        Uuid::new_v5(&self.0, format!("{index}:{source}").as_bytes())
    }
}

/// Decides whether a request's timestamps are precise enough to make it unique, so that an
/// identical request must be a resend. A single millisecond timestamp is not enough, because a
/// program may log the same line twice within one millisecond.
#[derive(Default)]
pub(super) struct Uniqueness {
    first_with_fraction: Option<Timestamp>,
}

impl Uniqueness {
    pub fn is_proved_by(&mut self, time: Timestamp) -> bool {
        match time.subsec_nanosecond() {
            0 => false,
            nanos => {
                nanos % 1_000_000 != 0 || *self.first_with_fraction.get_or_insert(time) != time
            }
        }
    }
}

/// Returns the more precise time, which is better evidence of uniqueness, or `first` on a tie.
pub(super) fn finest(first: Option<Timestamp>, second: Option<Timestamp>) -> Option<Timestamp> {
    let precision = |time: &Timestamp| {
        [1_000_000_000, 1_000_000].map(|unit| time.subsec_nanosecond() % unit != 0)
    };
    second.into_iter().chain(first).max_by_key(precision)
}
