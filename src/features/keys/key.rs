//! One key, as a node holds it.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::{StoredKey, bucket::Bucket};
use crate::{
    config::Grant,
    event::{Filter, Sender, Violation},
};

/// A sleep does not follow the clock when that is set, or the machine is suspended.
const MAX_SLEEP: Duration = Duration::from_secs(60);

pub struct Key {
    /// For a key from the file, its name.
    pub(super) id: String,
    pub(super) grant: Grant,
    /// `None` for a key from the file.
    pub(super) created_at: Option<Timestamp>,
    pub(super) expires_at: Option<Timestamp>,
    pub(super) sender: Arc<Sender>,
    pub(super) bucket: Bucket,
    pub(super) revoked: CancellationToken,
    /// Compiled at its first use, since most of many keys are idle.
    filter: OnceLock<Result<Arc<Filter>, Violation>>,
}

impl Key {
    pub(super) fn from_file(grant: Grant) -> Self {
        let sender = Sender {
            key: Some(grant.name.as_str().into()),
            filter: grant.filter.clone(),
            is_inbound: false,
        };
        Self {
            id: grant.name.clone(),
            grant,
            created_at: None,
            expires_at: None,
            sender: Arc::new(sender),
            bucket: Bucket::default(),
            revoked: CancellationToken::new(),
            filter: OnceLock::new(),
        }
    }

    pub(super) fn from_store(
        StoredKey { id, grant, created_at, expires_at, .. }: StoredKey,
    ) -> Self {
        Self { id: id.into(), created_at: Some(created_at), expires_at, ..Self::from_file(grant) }
    }

    pub(super) fn is_stored(&self) -> bool {
        self.created_at.is_some()
    }

    pub(super) fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|expiry| expiry <= now)
    }

    /// `None` if it never expires.
    pub fn time_left(&self) -> Option<Duration> {
        Some(self.expires_at?.duration_since(Timestamp::now()).try_into().unwrap_or_default())
    }

    pub(super) fn filter(&self) -> Result<Option<Arc<Filter>>, Violation> {
        let spec = self.grant.filter.as_ref();
        spec.map(|spec| self.filter.get_or_init(|| spec.compile_stored().map(Arc::new)).clone())
            .transpose()
    }

    /// Returns once it is revoked or has expired.
    pub(super) async fn ended(&self) {
        let expired = async {
            while let Some(left) =
                Some(self.time_left().unwrap_or(MAX_SLEEP)).filter(|left| !left.is_zero())
            {
                tokio::time::sleep(left.min(MAX_SLEEP)).await;
            }
        };
        self.revoked.run_until_cancelled(expired).await;
    }
}
