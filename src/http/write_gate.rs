//! Holds back the answer to a write until a synchronous backup has that write.

use actix_web::{HttpRequest, http::Method, web::Data};
use async_trait::async_trait;

use super::Problem;

#[derive(Clone, Copy, PartialEq)]
pub enum WriteKind {
    Ordinary,
    /// A seek, a skip, a resend, or a replay or discard of dead letters. These are rare, and take
    /// the backup longer to find.
    Steering,
}

/// A stream has one among its data only if its backup is synchronous.
#[async_trait]
pub trait WriteGate: Send + Sync {
    /// Fails if a write could not be answered now, so that it is refused before it is made.
    fn check_open(&self) -> Result<(), Problem>;

    /// Returns once every write that was made before the call may be answered.
    async fn pass(&self, kind: WriteKind) -> Result<(), Problem>;
}

/// Returns the gate that this request must pass. A worker's requests pass none: they move only a
/// cursor, and a cursor that is lost repeats deliveries but loses nothing. A webhook's test
/// stores nothing.
pub(super) fn gate_of(request: &HttpRequest) -> Option<(Data<dyn WriteGate>, WriteKind)> {
    let gate = request.app_data::<Data<dyn WriteGate>>().filter(|_| !request.method().is_safe())?;
    let action = request.path().strip_prefix("/subscribers/").and_then(|rest| rest.split_once('/'));
    let kind = match action {
        Some((_, "pull" | "ack" | "nack" | "extend" | "test")) => return None,
        Some(_) => WriteKind::Steering,
        None if request.path().starts_with("/dead-letters") => WriteKind::Steering,
        None => WriteKind::Ordinary,
    };
    Some((gate.clone(), kind))
}

/// A deletion is made even while the gate is closed, so that an outage cannot keep a key alive.
pub(super) fn refusal(gate: &dyn WriteGate, request: &HttpRequest) -> Option<Problem> {
    gate.check_open().err().filter(|_| request.method() != Method::DELETE)
}
