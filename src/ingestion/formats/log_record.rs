//! What the log formats share: records that carry no id, and whose time and level may be unknown.

use jiff::Timestamp;
use uuid::Uuid;

use super::{Intake, Stop};
use crate::{
    event::json::{JsonRef, ObjectWriter},
    ingestion::log_fields::{Field, LogFields},
};

pub(super) struct LogRecord<'a> {
    pub source: &'a str,
    pub fields: LogFields<'a>,
    /// The most precise of all the times in the record.
    pub finest_time: Option<Timestamp>,
    pub payload: JsonRef<'a>,
    pub attributes: JsonRef<'a>,
}

impl LogRecord<'_> {
    pub fn offer(&self, intake: &mut Intake<'_>) -> Result<(), Stop> {
        let mut event = ObjectWriter::new();
        if let Some(id) = intake.log_record_id(self.source, self.finest_time)? {
            event.text("id", id.hyphenated().encode_lower(&mut Uuid::encode_buffer()));
        }
        if let Field::Read(_, time) = self.fields.time {
            event.text("timestamp", &time.to_string());
        }
        event.text("source", self.source).text("type", "log").json("payload", self.payload);
        event.json("attributes", self.attributes);
        intake.note_fields(&self.fields);
        intake.offer(event.finish().view())
    }
}
