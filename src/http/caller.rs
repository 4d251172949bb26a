//! The extractor that checks a request's key.

use std::{
    future::{Ready, ready},
    marker::PhantomData,
    ops::Deref,
};

use actix_web::{
    FromRequest, HttpRequest,
    dev::Payload,
    http::header::{IF_MATCH, IF_NONE_MATCH},
    web::Data,
};

use super::{NamedStream, Problem, Shutdown, access::AccessRules};
use crate::{config::Scope, features::keys::Access};

/// The scopes as types, for [`Caller`].
pub mod scope {
    use crate::config::Scope;

    pub trait Required {
        const SCOPE: Scope;
        /// Whether its routes hold their answers to a key's filter. Others refuse a key that has one.
        const OBEYS_FILTER: bool = false;
        /// False for a route of the whole node, which holds its answer to the key's streams itself.
        const IS_OF_ONE_STREAM: bool = true;
    }

    pub struct Ingest;
    pub struct Records;
    pub struct Read;
    /// Reading what tells of the whole log.
    pub struct ReadAll;
    /// Listing what the node has.
    pub struct ReadNode;
    pub struct Consume;
    pub struct Admin;

    impl Required for Ingest {
        const SCOPE: Scope = Scope::Ingest;
        const OBEYS_FILTER: bool = true;
    }

    impl Required for Records {
        const SCOPE: Scope = Scope::Records;
        const OBEYS_FILTER: bool = true;
    }

    impl Required for Read {
        const SCOPE: Scope = Scope::Read;
        const OBEYS_FILTER: bool = true;
    }

    impl Required for ReadAll {
        const SCOPE: Scope = Scope::Read;
    }

    impl Required for ReadNode {
        const SCOPE: Scope = Scope::Read;
        const OBEYS_FILTER: bool = true;
        const IS_OF_ONE_STREAM: bool = false;
    }

    impl Required for Consume {
        const SCOPE: Scope = Scope::Consume;
        const OBEYS_FILTER: bool = true;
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
    access: Access,
    scope: PhantomData<S>,
}

impl<S> Deref for Caller<S> {
    type Target = Access;

    fn deref(&self) -> &Access {
        &self.access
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
                match rules.check_key(request.head(), S::SCOPE) {
                    Ok(access) if access.is_restricted() && !S::OBEYS_FILTER => {
                        Err(Problem::forbidden(
                            "this route tells of the whole log, and this key has a filter",
                        ))
                    }
                    Ok(access)
                        if S::IS_OF_ONE_STREAM
                            && !access.may_use_stream(NamedStream::of(request).name()) =>
                    {
                        Err(Problem::forbidden("this key is not for this stream"))
                    }
                    Ok(_) if S::SCOPE != Scope::Records && is_conditional_write(request) => {
                        Err(Problem::bad_request(
                            "this route cannot honour If-Match or If-None-Match, so nothing was \
                             written. To write conditionally, use records: PUT /records/{kind}/{id}",
                        ))
                    }
                    access => access.map(|access| Self { access, scope: PhantomData }),
                }
            }
            _ => Err(Problem::unavailable("this node is stopping")),
        })
    }
}

/// Only records check a precondition. Any other write would succeed, and its sender would believe
/// that the condition had held.
fn is_conditional_write(request: &HttpRequest) -> bool {
    !request.method().is_safe()
        && [IF_MATCH, IF_NONE_MATCH].iter().any(|name| request.headers().contains_key(name))
}
