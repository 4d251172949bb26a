//! Copies of a stream: an export is one file, and the continuous backup follows the stream into a
//! bucket. Both are made of the lines in `line.rs`, and `import.rs` loads both into either store.

pub mod continuous;
mod export;
mod import;
mod line;
mod sections;
mod spool;

pub use continuous::{Backup, BackupStatus};
pub use export::{Exported, export};
pub use import::{Import, Relation, Target, check_empty, check_not_served, read_header};
pub use line::{Contents, Header};
pub use spool::Spool;

pub type BackupError = Box<dyn std::error::Error + Send + Sync>;
