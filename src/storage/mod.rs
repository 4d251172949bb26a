//! The log, and the data stored alongside it.
//!
//! The traits define the few operations that each store must provide, and `sqlite` and `mongodb`
//! implement them. All logic above those operations is written once, in `log`.

mod dead_letters;
mod error;
pub mod lists;
pub mod log;
pub mod mongodb;
mod page;
mod records;
pub mod registry;
pub mod sqlite;
pub mod state;
mod traits;
pub mod trimming;

pub use dead_letters::{DeadLetter, DeadLetterStore, LetterQuery};
pub use error::{Result, StoreError};
pub use page::{Order, PageLimit};
pub use records::{RecordStore, Versions};
pub use traits::{
    AuditLine, AuditStore, Clash, IndexStore, Inserted, LeaseStore, LogStore, SaveOutcome, Select,
    Sifted, StateStore, StateValue, Store,
};
