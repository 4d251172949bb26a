//! What one request may see and do. Every restriction of a key is decided here.

use std::sync::Arc;

use actix_web::http::StatusCode;
use tokio::time::Instant;

use super::{Key, bucket::Excess};
use crate::{
    config::Scope,
    event::{Entry, Filter, Sender, excerpt, json},
    http::Problem,
    storage::StoreError,
};

/// The default is that of a node with no keys, where anyone may do anything.
#[derive(Clone, Default)]
pub struct Access {
    key: Option<Arc<Key>>,
    filter: Option<Arc<Filter>>,
}

impl Access {
    pub fn of(key: Arc<Key>, needed: Scope) -> Result<Self, Problem> {
        if !key.grant.has_scope(needed) {
            return Err(Problem::forbidden(format!(
                "this key lacks the scope {}",
                needed.as_str()
            )));
        }
        let damaged = |_| StoreError::Damaged(format!("the filter of the key {}", key.id));
        Ok(Self { filter: key.filter().map_err(damaged)?, key: Some(key) })
    }

    pub fn key_name(&self) -> Option<&str> {
        self.key.as_ref().map(|key| key.grant.name.as_str())
    }

    pub fn sender(&self) -> Arc<Sender> {
        self.key.as_ref().map_or_else(Sender::anonymous, |key| key.sender.clone())
    }

    pub fn is_restricted(&self) -> bool {
        self.filter.is_some()
    }

    pub fn may_use_stream(&self, name: &str) -> bool {
        let named = self.key.as_ref().and_then(|key| key.grant.streams.as_ref());
        named.is_none_or(|names| names.iter().any(|allowed| allowed == name))
    }

    /// A request's own filter, held within the key's.
    pub fn restrict(&self, filter: Filter) -> Filter {
        Filter { within: self.filter.clone(), ..filter }
    }

    /// Any other entry does not exist for this caller.
    pub fn may_see(&self, entry: &Entry) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter.matches(entry))
    }

    /// False if no entry of this type and source can be seen. `None` stands for any.
    pub fn may_see_some(&self, type_name: Option<&str>, source: Option<&str>) -> bool {
        self.filter.as_ref().is_none_or(|filter| {
            type_name.is_none_or(|name| filter.allows_type(name))
                && source.is_none_or(|source| filter.allows_source(source))
        })
    }

    pub fn may_see_subject(&self, subject: impl FnOnce() -> String) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter.matches_subject(Some(&subject())))
    }

    /// A key may write what it could read.
    pub fn check_write(&self, entry: &Entry) -> Result<(), Problem> {
        if self.may_see(entry) {
            return Ok(());
        }
        let shown = |text: &str| json::to_string(&excerpt(text, 60));
        Err(Problem::forbidden(format!(
            "this key's filter does not allow an entry with the type {}, the source {}, the subject {} \
             and this content",
            shown(&entry.raw.type_name),
            shown(&entry.raw.source),
            entry.processed.subject.as_deref().map_or("null".into(), shown),
        )))
    }

    /// `filter` is that of the subscriber, if it exists. A worker acks all that it has pulled, so it
    /// cannot be shown a part of a subscriber's facts: the others would be lost to their owners.
    pub fn check_subscriber(&self, name: &str, filter: Option<&Filter>) -> Result<(), Problem> {
        let named = self.key.as_ref().and_then(|key| key.grant.subscribers.as_ref());
        if named.is_some_and(|names| !names.iter().any(|allowed| allowed == name)) {
            return Err(Problem::forbidden("this key is not for this subscriber"));
        }
        if self
            .filter
            .as_ref()
            .is_some_and(|ours| !filter.is_some_and(|theirs| ours.covers(theirs)))
        {
            return Err(Problem::forbidden(
                "this key may only pull from a subscriber whose filter has all of the key's conditions",
            ));
        }
        Ok(())
    }

    /// Counts events against the key's rate.
    pub fn spend(&self, events: usize) -> Result<(), Problem> {
        let Some((key, rate)) =
            self.key.as_ref().and_then(|key| Some((key, key.grant.rate.as_ref()?)))
        else {
            return Ok(());
        };
        let too_many = |detail| Problem::new(StatusCode::TOO_MANY_REQUESTS, detail);
        key.bucket.take(rate, events, Instant::now()).map_err(|excess| match excess {
            Excess::For(wait) => {
                too_many(format!("this key is past its rate of {rate}")).retry_after(wait)
            }
            Excess::Always => too_many(format!(
                "this key's rate is {rate}, so a request may hold at most {} events",
                rate.events
            )),
        })
    }

    /// Returns once the key is revoked or has expired.
    pub async fn ended(self) {
        match self.key {
            Some(key) => key.ended().await,
            None => std::future::pending().await,
        }
    }
}
