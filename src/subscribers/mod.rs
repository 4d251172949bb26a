//! Delivers facts to users' own programs.

mod webhook;

pub use webhook::Webhook;
