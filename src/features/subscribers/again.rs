//! Adds facts that arrive as messages, such as dead letters, to a subscriber's resend list.

use bytes::Bytes;
use uuid::Uuid;

use super::fact::{Content, ReadyFact};
use crate::{
    event::FactHeader,
    features::dead_letters::{Parking, Reason},
    storage::{
        Result, Store,
        lists::{Admission, ListKind},
    },
};

/// `position_of` places each fact in the list, or drops the fact by returning `None`. A message
/// that is not a fact is parked.
pub(super) async fn send_again(
    store: &dyn Store,
    (name, id): (&str, Uuid),
    messages: Vec<Bytes>,
    position_of: impl Fn(&FactHeader) -> Option<u64>,
) -> Result<()> {
    let (mut items, mut letters) = (Vec::new(), Vec::new());
    // A queue may also hold roll calls, which have no body.
    for body in messages.into_iter().filter(|body| !body.is_empty()) {
        match ReadyFact::parse(&body) {
            Ok(fact) => {
                let Some(position) = position_of(&fact.header) else { continue };
                items.push(Content::Fact(fact).to_item(ListKind::Again.of(id), position));
            }
            Err(error) => {
                let parking = Parking { reason: Reason::Invalid, error, attempts: 1 };
                letters.push(parking.letter(name, id, body));
            }
        }
    }
    if !letters.is_empty() {
        store.add_letters(letters).await?;
    }
    store.add_items(items, Admission::IfRoom).await
}
