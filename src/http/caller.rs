//! The extractor that checks a request's key.

use std::{
    future::{Ready, ready},
    marker::PhantomData,
    sync::Arc,
};

use actix_web::{FromRequest, HttpRequest, dev::Payload, web::Data};

use super::{Problem, Shutdown, access::AccessRules};
use crate::config::ApiKey;

/// The scopes as types, for [`Caller`].
pub mod scope {
    use crate::config::Scope;

    pub trait Required {
        const SCOPE: Scope;
    }

    pub struct Ingest;
    pub struct Records;
    pub struct Read;
    pub struct Consume;
    pub struct Admin;

    impl Required for Ingest {
        const SCOPE: Scope = Scope::Ingest;
    }

    impl Required for Records {
        const SCOPE: Scope = Scope::Records;
    }

    impl Required for Read {
        const SCOPE: Scope = Scope::Read;
    }

    impl Required for Consume {
        const SCOPE: Scope = Scope::Consume;
    }

    impl Required for Admin {
        const SCOPE: Scope = Scope::Admin;
    }
}

/// A caller that has the scope `S`. It comes first among a handler's arguments, so that its
/// rejection takes precedence over those of other extractors.
///
/// It rejects every request once the node is stopping. A route without a `Caller` is public, and
/// keeps responding.
pub struct Caller<S> {
    /// `None` on a node that has no keys, where anyone may do anything.
    key: Option<Arc<ApiKey>>,
    scope: PhantomData<S>,
}

impl<S> Caller<S> {
    pub fn key_name(&self) -> Option<&str> {
        self.key.as_deref().map(|key| key.name.as_str())
    }
}

impl<S: scope::Required> FromRequest for Caller<S> {
    type Error = Problem;
    type Future = Ready<Result<Self, Problem>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let shared =
            request.app_data::<Data<AccessRules>>().zip(request.app_data::<Data<Shutdown>>());
        ready(match shared {
            Some((rules, shutdown)) if !shutdown.stopping.is_cancelled() => {
                let key = rules.check_key(request.head(), S::SCOPE);
                key.map(|key| Self { key, scope: PhantomData })
            }
            _ => Err(Problem::unavailable("this node is stopping")),
        })
    }
}
