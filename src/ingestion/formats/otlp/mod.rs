//! OTLP/HTTP logs, in protobuf and in JSON. The response uses the request's encoding.

mod decoder;
mod parts;
mod payload;
#[cfg(test)]
mod tests;
mod walk;

use actix_web::{HttpRequest, HttpResponse};
use opentelemetry_proto::tonic::collector::logs::v1::{
    ExportLogsPartialSuccess, ExportLogsServiceResponse,
};
use prost::Message;
use serde::Serialize;
use serde_json::json;

use super::{Format, Intake, Stop};
use crate::{
    event::excerpt,
    http::{Problem, media_type},
    ingestion::ParsedBatch,
};
use walk::{InJson, InProtobuf};

#[derive(Clone, Copy)]
pub(in crate::ingestion) enum Otlp {
    Protobuf,
    Json,
}

impl Format for Otlp {
    const GROWTH: usize = 4;

    fn read(&self, bytes: &[u8], intake: &mut Intake<'_>) -> Result<(), Stop> {
        intake.mark_as_batch();
        if let Self::Protobuf = self {
            return walk::records::<InProtobuf>(bytes, intake);
        }
        let mut outcome = Err(Problem::bad_request("the body holds no OTLP request").into());
        intake.each_piece(bytes, |intake, document| {
            outcome = Ok(());
            walk::records::<InJson>(document, intake)
        })?;
        outcome
    }
}

/// `google.rpc.Status`, whose code OTLP does not use.
#[derive(Message, Serialize)]
struct Status {
    #[prost(string, tag = "2")]
    message: String,
}

const PROTOBUF: &str = "application/x-protobuf";

impl Otlp {
    pub fn of(request: &HttpRequest) -> Self {
        if media_type(request).ends_with("protobuf") { Self::Protobuf } else { Self::Json }
    }

    pub fn success(self, batch: &ParsedBatch) -> HttpResponse {
        let partial_success = batch.rejected.first().map(|first| ExportLogsPartialSuccess {
            rejected_log_records: batch.rejected.len() as i64,
            error_message: format!(
                "kept as dead letters. In record {}, {}",
                first.index,
                excerpt(&first.to_string(), 300)
            ),
        });
        let mut head = HttpResponse::Ok();
        match (self, partial_success) {
            (Self::Protobuf, partial_success) => head
                .content_type(PROTOBUF)
                .body(ExportLogsServiceResponse { partial_success }.encode_to_vec()),
            (Self::Json, None) => head.json(json!({})),
            (Self::Json, Some(partial)) => head.json(json!({ "partialSuccess": {
                "rejectedLogRecords": partial.rejected_log_records.to_string(),
                "errorMessage": partial.error_message,
            } })),
        }
    }

    /// OTLP uses 400 for all bad data, and its clients do not retry a 408, so that becomes a 503.
    pub fn failure(self, mut problem: Problem) -> HttpResponse {
        let has_stalled = problem.status == 408;
        problem.status = match problem.status {
            422 => 400,
            408 => 503,
            status => status,
        };
        let (mut head, status) = (problem.head(), Status { message: problem.detail });
        if has_stalled {
            head.force_close();
        }
        match self {
            Self::Protobuf => head.content_type(PROTOBUF).body(status.encode_to_vec()),
            Self::Json => head.json(status),
        }
    }
}
