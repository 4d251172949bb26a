//! Webhooks, pulling workers, and the subscribers that a queue feeds.

mod api;
mod from_file;
mod held;
mod idle;
mod narrowing;
mod operating;
mod pull;
mod push;
mod queues;
mod receipts;
mod receivers;
mod states;
mod trouble;
mod upgrade;

use serde_json::{Value, json};

use crate::support::{client::Client, receiver::Receiver};

/// `base` with the members of `more`.
fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// A webhook for everything, to `/NAME` at the receiver.
fn webhook(receiver: &Receiver, name: &str, more: Value) -> Value {
    merged(json!({ "handler": "webhook", "url": receiver.url(name), "filter": {} }), more)
}

async fn add_webhook(node: &Client, receiver: &Receiver, name: &str, more: Value) -> Value {
    node.put(&format!("/subscribers/{name}"), webhook(receiver, name, more)).await.expect(201)
}

/// Asserts that the seqs are these, and rise within each remainder of `subjects`.
#[track_caller]
fn assert_whole_and_by_subject(taken: &[u64], head: u64, subjects: u64) {
    for subject in 0..subjects {
        let of_subject = |seq: &u64| seq % subjects == subject;
        let found: Vec<_> = taken.iter().copied().filter(of_subject).collect();
        assert_eq!(found, Vec::from_iter((1..=head).filter(of_subject)));
    }
}
